"""This package stores a zoo, either in one folder or in Postgres and a bucket."""
