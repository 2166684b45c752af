"""The board's sections. Each has its `PAGES`, by path, and the `ACTIONS` that their forms take."""
