"""From flags to a first state; schedules, optimisers, devices and workers."""
