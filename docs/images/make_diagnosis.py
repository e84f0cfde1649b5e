"""Draw the README's picture from a real check: ``python docs/images/make_diagnosis.py``."""

from pathlib import Path

import numpy as np

import jaxref
from jaxref import viz
from jaxref.api.reporting import text_report
from jaxref.viz.canvas import render_png

model = jaxref.load(jaxref.example("digits_int8.tosa"))
images = np.load(jaxref.example("digits_int8.input.npy"))
report = jaxref.check(model, images, dict(np.load(jaxref.example("digits_int8.faulty.npz"))))
[fault] = report.faults

figure = viz.deviation(report)
figure.set_figheight(figure.get_figheight() + 0.3)
location, cause = text_report.format_location(fault), text_report.format_cause(fault)
finding = f"{report.verdict.upper()} {location}. Cause, {cause}"
figure.suptitle(f"{finding}\n{figure.get_suptitle()}", fontsize=11, linespacing=1.6)
Path(__file__).with_name("diagnosis.png").write_bytes(render_png(figure))
