# STUB preflight/analysis/slow_job/symptoms.py
# ruff: noqa
import importlib, sys
from preflight.analysis.slow_job.symptoms import BUSY_PCT as BUSY_PCT
from preflight.analysis.slow_job.symptoms import BusyGpu as BusyGpu
from preflight.analysis.slow_job.symptoms import ErrorCounter as ErrorCounter
from preflight.analysis.slow_job.symptoms import FALSE_ALARM_RATE as FALSE_ALARM_RATE
from preflight.analysis.slow_job.symptoms import FLAP_COUNTER as FLAP_COUNTER
from preflight.analysis.slow_job.symptoms import GpuLoad as GpuLoad
from preflight.analysis.slow_job.symptoms import Increase as Increase
from preflight.analysis.slow_job.symptoms import MAX_SAMPLES as MAX_SAMPLES
from preflight.analysis.slow_job.symptoms import MIN_CLOCK_LOSS as MIN_CLOCK_LOSS
from preflight.analysis.slow_job.symptoms import MIN_ERROR_COUNT as MIN_ERROR_COUNT
from preflight.analysis.slow_job.symptoms import MIN_EXTRA_POWER as MIN_EXTRA_POWER
from preflight.analysis.slow_job.symptoms import MIN_GPUS as MIN_GPUS
from preflight.analysis.slow_job.symptoms import MIN_RATE_RATIO as MIN_RATE_RATIO
from preflight.analysis.slow_job.symptoms import MIN_SAMPLES as MIN_SAMPLES
from preflight.analysis.slow_job.symptoms import RATE_COUNTERS as RATE_COUNTERS
from preflight.analysis.slow_job.symptoms import RECENT_REPORTS as RECENT_REPORTS
from preflight.analysis.slow_job.symptoms import reports_with_counters as reports_with_counters
from preflight.analysis.slow_job.symptoms import summarise_load as summarise_load

sys.modules[__name__] = importlib.import_module("preflight.analysis.slow_job.symptoms")
