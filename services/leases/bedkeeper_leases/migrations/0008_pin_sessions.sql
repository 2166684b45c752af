-- No table changes. A pin may now name its lab host, and an older replica must not put back functions that ignore it.
SELECT;
