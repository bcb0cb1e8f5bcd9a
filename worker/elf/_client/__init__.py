"""Being a member of a job: joining, committing, leaving, and the connection to the controller."""
