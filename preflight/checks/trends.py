# STUB
from preflight.checks.base import CounterGrowth as CounterGrowth
from preflight.checks.base import Node

counter_growth = Node.counter_growth
