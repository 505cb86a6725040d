"""Verification: does the sandbox that runs match the spec that was asked for?"""
