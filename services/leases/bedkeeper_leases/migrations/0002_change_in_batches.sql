-- Only functions change. This keeps an older replica from putting its own back.
SELECT;
