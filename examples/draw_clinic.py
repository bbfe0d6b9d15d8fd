"""Draws the tutorial's data: python draw_clinic.py FOLDER [PATIENTS_PER_SITE]

Each patient has two pictures of a skin spot, which is round if it is benign and lobed if it is a melanoma. Each site
has a camera of its own. FOLDER gets `labels.csv`, for four sites, and `coast.csv`, for a fifth site that has labels
for only a third of its patients.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 64
# The colour of the skin, the colour of a spot, and the camera's noise.
CAMERAS = {
    "north": ((215, 170, 150), (105, 65, 50), 5),
    "south": ((180, 135, 105), (70, 45, 35), 5),
    "east": ((200, 180, 175), (110, 80, 85), 8),
    "west": ((195, 160, 120), (105, 75, 45), 7),
    "coast": ((135, 135, 165), (100, 95, 125), 12),
}
NEW_SITE = "coast"
# The depth of a spot's lobes, as a share of its radius.
LOBES = {"benign": (0.0, 0.08), "melanoma": (0.15, 0.4)}
# So many of north's files are also listed at west, which gives `audit` a leak to find.
COPIES = 4


def picture(site, depth, rng):
    skin, spot, noise = CAMERAS[site]
    angles = np.linspace(0, 2 * np.pi, 90)
    radii = rng.uniform(0.24, 0.3) * (1 + depth * np.cos(5 * angles + rng.uniform(0, 2 * np.pi)))
    outline = rng.uniform(0.46, 0.54, 2) + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    mask = Image.new("L", (3 * SIDE, 3 * SIDE))
    ImageDraw.Draw(mask).polygon((3 * SIDE * outline).ravel().tolist(), fill=255)
    cover = np.asarray(mask.reduce(3))[..., None] / 255
    # Freckles give each picture a texture of its own, as real skin has.
    freckles = Image.fromarray(rng.normal(0, 10, (16, 16)).astype(np.float32)).resize((SIDE, SIDE))
    pixels = cover * rng.normal(spot, 8) + (1 - cover) * rng.normal(skin, 8) + np.asarray(freckles)[..., None]
    return Image.fromarray(rng.normal(pixels, noise).clip(0, 255).astype(np.uint8))


def draw_site(folder, site, patients, rng):
    """Saves the site's images, and returns a row of the table for each."""
    (folder / site).mkdir(parents=True, exist_ok=True)
    rows = []
    for patient in range(patients):
        label = "melanoma" if patient % 5 < 2 else "benign"
        depth = rng.uniform(*LOBES[label])
        shown = "" if site == NEW_SITE and patient >= patients // 3 else label
        for _ in range(2):
            path = f"{site}/{len(rows):04d}.png"
            picture(site, depth, rng).save(folder / path)
            rows.append({"path": path, "label": shown, "site": site, "patient_id": f"{site}-{patient}"})
    return rows


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {path}: {len(rows)} images, {sum(bool(row['label']) for row in rows)} of them labelled.")


def main(folder, patients="150"):
    folder, rng = Path(folder), np.random.default_rng(0)
    sites = {site: draw_site(folder, site, int(patients), rng) for site in CAMERAS}
    for original, copy in zip(sites["north"][:COPIES], sites["west"], strict=False):
        (folder / copy["path"]).write_bytes((folder / original["path"]).read_bytes())
    write_table(folder / "labels.csv", [row for site in sites if site != NEW_SITE for row in sites[site]])
    write_table(folder / f"{NEW_SITE}.csv", sites[NEW_SITE])


if __name__ == "__main__":
    main(*sys.argv[1:])
