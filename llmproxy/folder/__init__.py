"""What the gateway keeps of its own in the data folder: usage, budgets, owners of responses, and tables.

Every decision is made from memory. The folder has a copy that is at most a moment behind, so its loss costs
knowledge and never a request. `data_folder.DataFolder` puts the parts together.
"""
