from .aggregate import AggregateUploads as AggregateUploads
from .fit import SummarizeColumns as SummarizeColumns
from .rounds import RunClients as RunClients
from .rounds import RunRoundsFannedOut as RunRoundsFannedOut
from .rounds import RunRoundsInWorker as RunRoundsInWorker
from .shard import Shard as Shard
from .tflite import BenchmarkTflite as BenchmarkTflite
from .trials import RunTrials as RunTrials
