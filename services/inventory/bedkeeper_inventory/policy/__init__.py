"""The document `policy`: pools of beds, and limits on users and teams."""
