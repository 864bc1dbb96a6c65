"""Who used which joules: counted as attempts end, kept in SQLite, and given back as totals."""
