"""What the commands do with a task or a stored run. ``cli.py`` holds their arguments."""
