import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from fitvision import Instances
from fitvision.tracking import Tracker, appearance
from fitvision.tracking.camera import Background
from fitvision.tracking.motion import Habits, Motion
from helpers import individuals, matcher

RED, BLUE = (200, 30, 30), (30, 30, 200)


def at(*centres, half=(10, 20), **fields):
    centres = np.reshape(centres, (-1, 2))
    return Instances(np.hstack([centres - half, centres + half]), **fields)


def ids_of(frames, step=0.04, images=None, **settings):
    tracker, images = Tracker(**settings), images or [None] * len(frames)
    pairs = enumerate(zip(frames, images, strict=True))
    return [tracker.update(*pair, time=n * step).track_ids.tolist() for n, pair in pairs]


def painted(objects, colours, ground=None):
    image = np.full((200, 400, 3), 128, np.uint8) if ground is None else ground.copy()
    for (left, top, right, bottom), colour in zip(objects.boxes.astype(int), colours, strict=True):
        image[top:bottom, left:right] = colour
    return image


def texture(height, width):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(height, width)), 3)
    return np.dstack([(128 + 400 * noise).clip(0, 255).astype(np.uint8)] * 3)


@pytest.mark.parametrize("seed", range(4))
def test_objects_keep_their_ids_at_a_low_and_variable_rate_without_overlap(seed):
    rng, tracker, seen = np.random.default_rng(seed), Tracker(), set()
    starts = np.column_stack([rng.uniform(0, 500, 8), 100 * np.arange(8)])
    velocities = np.column_stack([rng.choice([-1, 1], 8) * rng.uniform(60, 90, 8), np.zeros(8)])
    for time in np.cumsum(rng.choice([0.35, 0.5, 0.9], 15)):
        order = rng.permutation(8)
        objects = at(*(starts + velocities * time + rng.normal(0, 1, (8, 2)))[order])
        objects["truth"] = order
        tracked = tracker.update(objects, time=time)
        assert len(tracked) == 8 and tracked["image_time"] == time
        seen |= set(zip(tracked["truth"], tracked.track_ids, strict=True))
    assert len(seen) == 8


@pytest.mark.parametrize("step", [0.04, 0.2, 2])
def test_an_object_that_moves_five_times_its_width_in_a_frame_is_one_track(step):
    assert ids_of([at((100 * n, 0)) for n in range(10)], step) == [[1]] * 10


def test_a_long_pause_ends_the_tracks_unless_all_frames_are_that_far_apart():
    assert ids_of([at((0, 0))] * 4, 60) == [[1], [2], [2], [2]]
    assert ids_of([at((0, 0))] * 4, 60, max_age=100) == [[1]] * 4


def test_one_long_step_predicts_as_many_short_ones_do():
    once, often = (Motion.of(at((50, 50)).boxes, Habits()) for _ in "ab")
    for motion, steps in ((once, [1.0]), (often, [0.01] * 100)):
        motion.velocities += [30, -10]
        for step in steps:
            motion.advance(step, Habits())
    for name, values in vars(once).items():
        assert values == pytest.approx(getattr(often, name), rel=0.02), name


def test_a_hidden_object_keeps_its_id_for_max_age():
    frames = [at((10 * n, 0)) if n < 10 or n >= 20 else at() for n in range(24)]
    assert ids_of(frames, 0.2)[-1] == [1]
    assert ids_of(frames, 0.2, max_age=1)[-1] == [2]


def test_a_fast_object_is_known_on_its_course_after_seconds():
    frames = [at((7 * n, 7 * n)) if n < 50 or n >= 115 else at() for n in range(120)]
    assert ids_of(frames)[-1] == [1]


def test_a_newcomer_does_not_take_the_id_of_an_object_that_left():
    leaving = [at((330 + 20 * n, 100), image_size=(200, 400)) for n in range(4)]
    coming = [at((390 - 20 * n, 100), image_size=(200, 400)) for n in range(3)]
    assert ids_of([*leaving, *[at(image_size=(200, 400))] * 4, *coming], 0.2)[-1] == [2]


def test_a_low_score_continues_a_track_and_starts_none():
    frames = [at((n, 0), (300, 0), scores=[score, 0.4]) for n, score in enumerate([0.9, 0.9, 0.3])]
    frames.append(at((3, 0), scores=[0.1]))
    assert ids_of(frames, conf=0.5) == [[1], [1], [1], []]
    assert ids_of(frames[:1], conf=0.35) == [[1, 2]]


def test_a_false_detection_in_one_frame_gets_no_id():
    frames = [at((0, 0)), at((0, 0), (300, 0)), *[at((0, 0))] * 9, *[at((0, 0), (0, 300))] * 2]
    assert ids_of(frames) == [[1]] * 12 + [[1, 2]]


@pytest.mark.parametrize("names", [("lorry", "van"), (3, -1)])
def test_a_tracks_class_is_steady_and_a_box_of_each_class_is_one_object(names):
    tracker = Tracker()
    for number, kind in enumerate([0, 0, 1, 0, 1]):
        tracked = tracker.update(at((number, 0), labels=[names[kind]]))
        assert tracked.labels.tolist() == [names[0]] and tracked.track_ids.tolist() == [1]
    twice = at((0, 0), (1, 0), labels=names, scores=[0.9, 0.8])
    assert ids_of([twice] * 5) == [[1]] * 5


def test_oriented_objects_with_the_same_extent_are_two():
    crossing = Instances(oriented_boxes=[[50, 50, 80, 9, 45], [50, 50, 80, 9, -45]], labels=[0, 1])
    tracked = Tracker().update(crossing)
    assert tracked.track_ids.tolist() == [1, 2] and (tracked.corners == crossing.corners).all()


def test_every_field_stays_with_its_object_and_the_input_is_unchanged():
    masks = np.zeros((3, 50, 300), bool)
    for row in range(3):
        masks[row, 10:40, 100 * row : 100 * row + 20] = True
    points = np.arange(18).reshape(3, 2, 3)
    objects = Instances(masks=masks, keypoints=points, scores=[0.9, 0.01, 0.8])
    tracked = Tracker().update(objects)
    assert (tracked.masks == masks[::2]).all() and (tracked.keypoints == points[::2]).all()
    assert objects.track_ids is None and "image_time" not in objects


def test_boxes_are_steadied_as_far_as_they_jitter():
    truth = np.array([at((100 + 3 * n, 50 + n**2 / 50)).boxes[0] for n in range(60)])
    noisy = truth + np.random.default_rng(0).normal(0, 2, truth.shape)

    def errors(boxes, **settings):
        tracker = Tracker(**settings)
        return np.abs([tracker.update(Instances([box])).boxes[0] for box in boxes] - truth).mean()

    assert errors(truth) == 0 and errors(noisy, smooth=False) == np.abs(noisy - truth).mean()
    assert errors(noisy) < 0.7 * errors(noisy, smooth=False)


def meeting():
    """Two objects walk up to each other and turn back, which looks like passing."""
    return [at((200 - gap, 100), (200 + gap, 100)) for gap in (82, 62, 42, 22, 22, 42, 62)]


def test_colours_tell_apart_what_motion_cannot():
    frames = meeting()
    frames[4:4] = [at()]
    images = [painted(objects, [RED, BLUE][: len(objects)]) for objects in frames]
    assert ids_of(frames, 0.5)[-1] == ids_of(frames, 0.5, images, appearance=None)[-1] == [2, 1]
    assert ids_of(frames, 0.5, images)[-1] == [1, 2]
    assert ids_of(frames, 0.5, list(map(Image.fromarray, images)))[-1] == [1, 2]
    alike = [painted(objects, [RED] * len(objects)) for objects in frames]
    assert ids_of(frames, 0.5, alike) == ids_of(frames, 0.5)


@pytest.mark.slow
def test_a_reidentifier_describes_the_crops():
    reid, objects = matcher(epochs=1).fit(*individuals(3, 2)), at((50, 100), (395, 190))
    image = np.random.default_rng(0).integers(0, 255, (200, 400, 3), np.uint8)
    tracker = Tracker(appearance=reid)
    tracker.update(objects, image)
    expected = reid.transform([image[80:120, 40:60], image[170:, 385:]])
    assert tracker._tracks.looks == pytest.approx(expected, abs=1e-5)


def test_colours_are_those_of_a_plain_histogram():
    image, box = texture(48, 16) // np.uint8([1, 2, 3]), np.array([[0.0, 0, 15, 47]])
    rows, columns = (appearance._DOWN * 47).astype(int), (appearance._ACROSS * 15).astype(int)
    levels, stripes = np.linspace(0, 1, appearance._LEVELS), np.zeros((4, appearance._BINS))
    for (i, j), weight in np.ndenumerate(appearance._WEIGHTS):
        red, green, blue = image[rows[i], columns[j]].astype(float)
        total = red + green + blue
        hues = np.array([red - green, (red + green) / 2 - blue]) / (total + appearance._DARK)
        values = np.sqrt(total / 765), *(0.5 + hues / (abs(hues) + appearance._GREY) / 2)
        light, a, b = ([np.interp(v, levels, one) for one in np.eye(len(levels))] for v in values)
        stripes[4 * i // len(rows)] += weight * np.r_[light, np.outer(a, b).ravel()]
    expected = np.sqrt(stripes.ravel() / stripes.sum())
    assert appearance.colours(image, box)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1, 90 - 35j), (1.06, -30), (0.97 + 0.03j, 12j)])
def test_the_cameras_move_is_measured_on_the_background(scale, shift):
    scene, origin = Image.fromarray(texture(800, 1000)), 180 + 160j
    a, b = 1 / complex(scale), origin - shift / scale
    before = scene.crop((180, 160, 820, 640))
    inverse = (a.real, -a.imag, b.real, a.imag, a.real, b.imag)
    after = scene.transform((640, 480), Image.AFFINE, inverse, Image.BILINEAR)
    large = at((320, 240), half=(80, 150))  # which goes with the camera
    images = [np.array(image) for image in (before, after)]
    images[1][90:390, 240:400] = images[0][90:390, 240:400]
    move = Background(images[1], large.boxes).move_from(Background(images[0], large.boxes))
    for point in (100 + 100j, 540 + 380j):
        assert abs(move[0] * point + move[1] - (scale * point + shift)) < 4


def test_a_background_that_tells_nothing_gives_no_move():
    rng, none = np.random.default_rng(0), np.zeros((0, 4))
    plain = [painted(at((x, 100)), [RED]) for x in (100, 130)]  # an object that was not detected
    for first, second in (plain, rng.integers(0, 255, (2, 200, 400, 3), np.uint8)):
        assert Background(second, none).move_from(Background(first, none)) is None


@pytest.mark.parametrize("size", [(128, 128), (480, 640)])
@pytest.mark.parametrize("noise", [3, 20])
def test_a_sensors_noise_on_a_plain_wall_is_no_move_of_the_camera(size, noise):
    frames = np.random.default_rng(0).normal(90, noise, (30, *size, 1)).clip(0, 255).repeat(3, 3)
    walls = [Background(frame.astype(np.uint8), np.zeros((0, 4))) for frame in frames]
    assert [b.move_from(a) for a, b in itertools.pairwise(walls)] == [None] * 29


@pytest.mark.parametrize(("has_images", "jolt"), [(True, 60), (False, 42)])
def test_ids_survive_a_jolt_of_the_camera(has_images, jolt):
    """Boxes alone cannot show a jolt of exactly the objects' spacing."""
    ground, lefts = texture(200, 600), [0, 0, 0, 0, jolt, jolt, 5]
    frames = [at(*[(x - left, 100) for x in (120, 180, 240, 300)]) for left in lefts]
    views = [ground[:, left : left + 400] for left in lefts]
    images = [painted(f, [RED] * 4, view) for f, view in zip(frames, views, strict=True)]
    images = images if has_images else None
    assert ids_of(frames, 0.1, images) == [[1, 2, 3, 4]] * 7
    assert ids_of(frames, 0.1, images, compensate=False)[4] != [1, 2, 3, 4]


def test_odd_frames_do_no_harm():
    tracker, odd = Tracker(), [[5, 5, 5, 5], [-90, -90, -50, -50], [0, 0, 1e6, 1e6]]
    images = [None, np.zeros((1, 1, 3), np.uint8), np.zeros((90, 70)), texture(200, 400), None]
    for image in images:
        for objects in ({"boxes": odd}, {}, {"boxes": odd}):
            assert np.isfinite(tracker.update(objects, image, time=0).boxes).all()
    assert len(tracker.update({"boxes": odd}, time=1e9)) == 3


def test_a_trackers_memory_is_flat_and_it_can_be_pickled():
    tracker, sizes = Tracker(), []
    for number in range(300):
        objects = at((10 * (number % 10), 500 * (number // 10)))
        tracked = tracker.update(objects, time=number / 5)
        sizes.append(len(pickle.dumps(tracker)))
    assert tracked.track_ids.tolist() == [30] and max(sizes[200:]) < 1.05 * max(sizes[:100])
    assert pickle.loads(pickle.dumps(tracker)).update(objects).track_ids.tolist() == [30]


def test_bad_settings_and_frames_are_explained():
    (tracker := Tracker()).update({}, time=5)
    for call, words in {
        lambda: Tracker(conf=2): "conf must",
        lambda: Tracker(appearance="resnet"): "ReIdentifier",
        lambda: Tracker(frame_rate=0): "frame_rate must",
        lambda: tracker.update({}, time=4): "reset",
        lambda: tracker.update({}, time="now"): "seconds",
        lambda: tracker.update(at((0, 0), image_size=(9, 9)), texture(20, 20)): "for an image of",
        lambda: tracker.update(at(*np.zeros((3001, 2)))): "3,001 objects",
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


WITHOUT = """
import sys
sys.modules.update(torch=None, cv2=None, sklearn=None)
import numpy as np
import fitvision._cli.track
from fitvision.plotting import TrackPainter
from fitvision.tracking import Tracker, ZoneCounter
tracker, zone = Tracker(), ZoneCounter([(0, 0), (99, 0), (0, 99)])
for image in np.random.default_rng(0).integers(0, 255, (2, 99, 99, 3), np.uint8):
    zone.update(objects := tracker.update({"boxes": [[0, 0, 20, 20]]}, image))
print(zone.entries[0], TrackPainter([zone]).draw(image, objects).size)
"""


@pytest.mark.slow
def test_tracking_needs_neither_torch_nor_opencv():
    done = subprocess.run([sys.executable, "-c", WITHOUT], capture_output=True, text=True)
    assert done.stdout == "1 (99, 99)\n", done.stderr
