"""Text, photos and speech for the benchmark models.

Each source has eight items. The first four make the samples that a search sees, and the last four the
unseen ones, so the two sets share no sentence, photo or recording.
"""

import io
import shutil
import subprocess
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly

SPEECH_RATE = 16_000

PASSAGES = (
    "The ferry left the harbour twenty minutes late because a lorry had stalled on the ramp, and by the "
    "time it cleared the breakwater the wind had swung round to the north. Most passengers went below for "
    "tea. A few stayed on deck to watch the gannets diving. The captain announced that the crossing would "
    "take about three hours, and that the last bus to the village would wait at the pier. Nobody who had "
    "made the trip before believed the second part.",
    "To make the soup, soften two onions and a stick of celery in olive oil, then add the lentils, a bay "
    "leaf and enough cold water to cover everything by an inch. Simmer gently for 35 minutes. Do not add "
    "salt until the end, when you can judge how far the liquid has reduced. A squeeze of lemon brightens "
    "the flavour. It keeps for four days in the fridge, and it tastes better on the second day than on "
    "the first, especially with toasted bread.",
    "Astronomers estimate the distance to a nearby star by measuring how far it appears to shift against "
    "the background as the Earth travels from one side of its orbit to the other. The angle is tiny. Even "
    "for the closest stars it is smaller than a coin seen from several kilometres away. Telescopes in "
    "space avoid the blur of the atmosphere, so they can apply the same method to objects thousands of "
    "light years from the Sun. Beyond that, other methods take over.",
    '"Did you remember to lock the back door?" Maria asked, as the train pulled out of the station. Her '
    "brother stared at the window for a long moment and said that he was almost sure. She sighed and "
    "began looking for the neighbour's number. It was raining again, the sandwiches were still on the "
    "kitchen table, and they had six hundred miles to go. Then he found the key in his coat pocket, "
    "which proved nothing at all, and they both started laughing.",
    "The city council voted on Tuesday to replace the old iron bridge, after engineers reported that "
    "repairs would cost $4.2 million and extend its life by no more than fifteen years. Work should begin "
    "in March. Shop owners on the east bank fear that the closure will drive customers away, and have "
    "asked for a temporary footbridge. The mayor promised an answer before the end of the month, but "
    "warned that the budget for next year is already stretched.",
    "If the server stops responding after an upgrade, first check whether the disk is full, because the "
    "database refuses new connections when it cannot write to its log. Delete old backups if necessary. "
    "Next, restart the service and read the last fifty lines of its output. A message about permissions "
    "usually means that the new version runs under a different account. Change the owner of the data "
    "folder, try again, and write down what you did.",
    "Honeybees survive the winter by crowding into a tight ball around their queen and shivering their "
    "flight muscles, which keeps the centre of the cluster warm even when snow covers the hive. Workers "
    "take turns on the cold outer layer. The colony may eat twenty kilograms of honey before the first "
    "willows flower. A careful keeper lifts one side of the box in February to feel its weight, and adds "
    "sugar if it seems too light. Opening the lid does more harm than good.",
    "With ten minutes left and the score at 2-2, the visitors brought on a teenager who had never played "
    "a league match, and her very first touch sent the ball against the post. The crowd fell silent. Her "
    "second was a simple pass, and her third curled into the top corner from the edge of the area. "
    "Afterwards she told reporters that she had been trying to cross it. Her coach, who had seen her do "
    "the same thing all week in training, only smiled.",
)

_PHOTOS = (
    ("skimage", "data/astronaut.png"),
    ("skimage", "data/chelsea.png"),
    ("skimage", "data/coffee.png"),
    ("sklearn", "datasets/images/china.jpg"),
    ("skimage", "data/rocket.jpg"),
    ("skimage", "data/motorcycle_left.png"),
    ("skimage", "data/camera.png"),
    ("sklearn", "datasets/images/flower.jpg"),
)

_VOICES = ("en-gb", "en-us+f3", "en-gb-scotland", "en-us", "en-gb+f2", "en-029", "en-us+m3", "en-gb+f4")


def photos() -> list[Image.Image]:
    """Photographs that ship inside scikit-image and scikit-learn, in RGB."""
    return [
        Image.open(io.BytesIO(files(package).joinpath(path).read_bytes())).convert("RGB")
        for package, path in _PHOTOS
    ]


def crops(photo: Image.Image, count: int) -> list[Image.Image]:
    """Different square views of one photo, along its diagonal, to fill a batch."""
    side = min(photo.size) * 3 // 4
    lefts = np.linspace(0, photo.width - side, count, dtype=int)
    tops = np.linspace(0, photo.height - side, count, dtype=int)
    return [photo.crop((x, y, x + side, y + side)) for x, y in zip(lefts, tops, strict=True)]


def speech() -> list[NDArray[np.float32]]:
    """The passages as read by espeak-ng, in mono at SPEECH_RATE."""
    if shutil.which("espeak-ng") is None:
        raise SystemExit("The speech samples need espeak-ng, which is not on PATH. Install it and rerun.")
    recordings = []
    for passage, voice in zip(PASSAGES, _VOICES, strict=True):
        wav = subprocess.run(["espeak-ng", "-v", voice, "--stdout", passage], capture_output=True, check=True)
        rate, pcm = wavfile.read(io.BytesIO(wav.stdout))
        recordings.append(resample_poly(pcm / 32768, SPEECH_RATE, rate).astype(np.float32))
    return recordings
