"""These commands run and administer a server, on a machine that can reach its storage."""
