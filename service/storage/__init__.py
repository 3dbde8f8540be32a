"""Where a zoo is kept: in one folder, or in Postgres and a bucket."""
