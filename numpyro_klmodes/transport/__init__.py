"""Maps under which a posterior is close to a standard normal, and their fit to draws.

NUTS runs in them, masses are computed in them, and `repair` makes guides of them.
"""
