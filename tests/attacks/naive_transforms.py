"""Transforms of one image by slicing and library calls. Only the random numbers are shared."""

import numpy as np
import torch
from scipy import fft
from scipy.interpolate import RBFInterpolator
from torch.nn import functional
from torchvision.transforms.functional import InterpolationMode, rotate


def turn(u, degrees):
    return rotate(u, float(degrees), InterpolationMode.BILINEAR)


def shuffled(u, axis, shares, keys):
    ends = np.round(np.cumsum(shares) / np.sum(shares) * u.shape[axis]).astype(int)
    pieces = u.tensor_split(ends[:-1].tolist(), axis)
    return [pieces[index] for index in np.argsort(keys)]


def bsr(u, draws, blocks=3, degrees=24):
    def numbers(name, lines):
        own = draws.child(name)
        shares, keys = (
            each.uniform(lines, blocks)[0].numpy() for each in (own, own.child("order"))
        )
        return list(zip(1 + shares, keys, strict=True))

    stands = draws.child("axis").uniform() < 0.5
    strips = shuffled(u.mT if stands else u, 2, *numbers("strips", 1)[0])
    angles = degrees * draws.child("angles").symmetric(blocks)[0].double()
    each = zip(strips, angles, numbers("blocks", blocks), strict=True)
    whole = torch.cat([torch.cat(shuffled(turn(s, a), 3, *cuts), 3) for s, a, cuts in each], 2)
    return whole.mT if stands else whole


def sia(u, draws):
    def edges(axis):
        cuts = 1 + draws.child("cuts", axis).integers(u.shape[axis] - 1, 2)[0]
        return [0, *sorted(cuts.tolist()), u.shape[axis]]

    kinds = draws.child("kinds").integers(7, 9)[0].tolist()
    amounts = draws.child("amounts").uniform(9)[0].tolist()
    noise = 16 / 255 * draws.child("noise").symmetric(*u.shape[1:]).double()
    rows, columns, result = edges(2), edges(3), torch.zeros_like(u)
    for index, (kind, amount) in enumerate(zip(kinds, amounts, strict=True)):
        i, j = divmod(index, 3)
        where = (..., slice(rows[i], rows[i + 1]), slice(columns[j], columns[j + 1]))
        block = u[where]
        result[where] = [
            block.roll(int(amount * block.shape[2]), 2),
            block.roll(int(amount * block.shape[3]), 3),
            block.flip(2),
            block.flip(3),
            block.rot90(2, (2, 3)),
            block * amount,
            (block + noise[where]).clamp(0, 1),
        ][kind]
    return result


def spectrum(u, gains):
    scaled = gains.numpy() * fft.dctn(u.numpy(), axes=(2, 3))
    return torch.from_numpy(fft.idctn(scaled, axes=(2, 3)))


def spline(u, offset):
    knots = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], float)
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in u.shape[:1:-1])), -1)
    # The spline is linear in its knots' values, so this is the centre's share of each point.
    share = RBFInterpolator(knots, np.eye(9)[4], kernel="thin_plate_spline")(grid.reshape(-1, 2))
    moved = torch.from_numpy(grid) + torch.from_numpy(share).view(*grid.shape[:2], 1) * offset
    return functional.grid_sample(u, moved[None], align_corners=False)
