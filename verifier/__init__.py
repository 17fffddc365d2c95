"""A token-level value model: how likely is this reasoning to end correct?"""
