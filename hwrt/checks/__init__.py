"""Run-time checks: assertions, budgets, shadow checks, observers and reproducers.

They attach as a run hook.
"""
