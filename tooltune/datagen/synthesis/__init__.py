"""`tooltune generate`: a teacher plays scenarios against the tools, and what passes the checks is kept."""
