"""The mixture paper's own likelihood, which is kept so that its tables can be reproduced."""
