"""The format of executor definitions, which the inventory checks and dispatch follows."""
