import os
import pathlib
import time

path = pathlib.Path(os.environ["AIP_CHECKPOINT_DIR"], "note")
if path.exists():
    print("found", path.read_text())
else:
    path.parent.mkdir(exist_ok=True)
    path.write_text("half done")
    time.sleep(600)
