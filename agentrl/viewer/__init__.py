"""`agentrl view`: pages of curves and episodes, made on the server from run folders that it only reads."""
