"""`make release`: marks the source as unedited. Run it only if the outputs have not changed.

If they have, also remove the earlier versions from released.toml.
"""

from pathlib import Path

import tomlkit

import minimal_ccd
from minimal_ccd.engines import source

if __name__ == "__main__":
    path = Path(source.__file__).with_name("released.toml")
    released = tomlkit.parse(path.read_text("utf-8"))
    released["replaced"] = source.REPLACED_SHA256
    released["source"][minimal_ccd.__version__] = source.SOURCE_SHA256
    path.write_text(tomlkit.dumps(released), "utf-8")
