"""What every command needs: the console, errors, durable files, ranks and worker processes."""
