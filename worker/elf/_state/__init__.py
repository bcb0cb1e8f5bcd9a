"""What every member must hold, and moving, saving and comparing it."""
