"""A job is work that outlives its request. This package has the jobs' routes, their kinds and their engine."""
