import os
import time

from covey import elastic

for shard in elastic.shards(6):
    if (shard, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "0"):
        time.sleep(600)
    print("did shard", shard)
