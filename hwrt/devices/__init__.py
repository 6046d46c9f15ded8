"""The runtime's view of each device: its health, its watchdog, its measured limits, and user code's
threads.
"""
