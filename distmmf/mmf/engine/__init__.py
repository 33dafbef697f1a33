"""The engine: survey, route, search and retire, stage after stage, until the trunk is left."""
