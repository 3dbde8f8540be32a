"""This package describes each kind of job."""
