"""From JSON schemas and a choice of tool to the grammar of a reply, in the model's own spelling."""
