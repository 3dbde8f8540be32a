"""This package stores a zoo in Postgres and an S3 bucket."""
