//! A new normal: prototypes from one pass over the images, and a threshold from the latest ones.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Layout, MOST_WEIGHT, State, blend};
use crate::anomaly::{Anomaly, MILLION, MOST_USUAL, Oddness, Prototypes, Scale};
use crate::wide::divide;
use crate::{Error, Model, Output};

/// The most images that the threshold is taken from.
const RECENT: usize = 128;
/// What lets a usual distance of zero grow.
const LEAST_ROOM: u32 = 256;

/// What is normal where the chip is, learned from images that it sees there. Any model will do,
/// and its head has no part in it.
pub struct Normal<'a>(State<'a>);

/// What comes before each cell's usual distance, and the prototypes.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Calibration {
    false_alarms: U32,
    scale: Scale,
    /// A ring. Each image was measured before it was learned from.
    recent: [Oddness; RECENT],
}

impl<'a> Normal<'a> {
    /// The examples that [`Self::judge`] needs. Hundreds give a better threshold.
    pub const LEAST_EXAMPLES: u32 = 10;
    const KIND: u16 = 2;

    /// The length of a buffer that holds this many prototypes. More of them cover more variety.
    pub fn buffer_bytes(model: &Model, prototypes: usize) -> usize {
        layout(model).bytes(prototypes)
    }

    /// Starts afresh, to allow this many false alarms in a million normal images. The buffer may
    /// start at any address and hold anything.
    pub fn new(model: &Model, buffer: &'a mut [u8], false_alarms: u32) -> Result<Self, Error> {
        if !(1..MILLION).contains(&false_alarms) {
            return Err(Error::BadRate);
        }
        let mut state = State::new(model, layout(model), buffer)?;
        let _ = U32::new(false_alarms).write_to_prefix(state.parts().0);
        Ok(Self(state))
    }

    /// Goes on from a buffer that starts with what [`Self::save`] gave. Its length may have changed.
    pub fn restore(model: &Model, buffer: &'a mut [u8]) -> Result<Self, Error> {
        State::restore(model, layout(model), buffer).map(Self)
    }

    /// All that has been learned, with a checksum: the start of the buffer.
    pub fn save(&mut self) -> &[u8] {
        self.0.save()
    }

    /// The number of examples so far.
    pub fn examples(&self) -> u32 {
        self.0.examples
    }

    /// Learns from the model's output for one normal image.
    pub fn learn(&mut self, output: &Output) -> Result<(), Error> {
        let features = self.0.features(output)?;
        let nearest = prototypes(self.0.layout, self.0.view().1).nearest(features, None);
        if let Some((index, _)) = nearest {
            self.calibrate(features, index).ok_or(Error::DamagedState)?;
        }
        let slot = self.0.grow().ok().or_else(|| self.make_room(nearest?));
        let number = self.0.examples;
        let (mean, weight) = slot.and_then(|slot| self.0.slot(slot)).ok_or(Error::DamagedState)?;
        absorb(mean, weight, features, 1, number);
        self.0.examples = number.wrapping_add(1);
        Ok(())
    }

    /// Scores the model's output for an image, and fills as much of a map as `map` has room for.
    pub fn judge<'m>(&self, output: &Output, map: &'m mut [u8]) -> Result<Anomaly<'m>, Error> {
        let (features, (fixed, slots)) = (self.0.features(output)?, self.0.view());
        let cells = prototypes(self.0.layout, slots).cells(features);
        let cells = cells.filter(|_| self.examples() >= Self::LEAST_EXAMPLES);
        let cells = cells.ok_or(Error::TooFewExamples)?;
        let (Calibration { scale, .. }, usual) =
            Calibration::ref_from_prefix(fixed).map_err(|_| Error::DamagedState)?;
        let usual = <[U32]>::ref_from_bytes(usual).unwrap_or_default();
        let score = scale.score(Oddness::new(&mut { cells }, usual, map));
        let map = map.get(..usual.len()).unwrap_or(map);
        Ok(Anomaly { score, threshold: scale.threshold.get(), map })
    }

    fn calibrate(&mut self, features: &[u8], nearest: usize) -> Option<()> {
        let (layout, number) = (self.0.layout, self.0.examples as usize);
        let (fixed, slots) = self.0.parts();
        let (calibration, usual) = Calibration::mut_from_prefix(fixed).ok()?;
        let usual = <[U32]>::mut_from_bytes(usual).ok()?;
        let cells = || prototypes(layout, slots).cells_from(nearest, features);
        // The earlier half of the images met prototypes that were still poor, and are left out.
        let count = number.div_ceil(2).clamp(1, RECENT);
        *calibration.recent.get_mut(number % RECENT)? = Oddness::new(&mut cells()?, usual, &mut []);
        for (usual, cell) in usual.iter_mut().zip(cells()?) {
            let most = usual.get().saturating_mul(MOST_USUAL).saturating_add(LEAST_ROOM);
            let cell = if count > 4 { cell.min(most) } else { cell };
            let step = cell.wrapping_sub(usual.get()) as i32 / (count.div_ceil(2) as i32).max(1);
            usual.set(usual.get().wrapping_add(step as u32));
        }
        let recent = (0..count).map(|age| calibration.recent[number.wrapping_sub(age) % RECENT]);
        calibration.scale = Scale::new(recent, calibration.false_alarms.get());
        Some(())
    }

    /// The slot for an image when all are in use. That is its nearest, unless it loses less to join
    /// two prototypes (Ward 1963). Each takes its turn to be tried, so the cost stays linear in them.
    fn make_room(&mut self, (nearest, distance): (usize, u32)) -> Option<usize> {
        let (layout, number) = (self.0.layout, self.0.examples);
        let (tried, all) =
            ((number as usize).checked_rem(self.0.slots)?, prototypes(layout, self.0.view().1));
        let Some((partner, gap)) = all.nearest(all.get(tried)?, Some(tried)) else {
            return Some(nearest);
        };
        let mut weight_of = |slot| Some(weight(self.0.slot(slot)?.1));
        let (own, theirs) = (weight_of(tried)?, weight_of(partner)?);
        let loss = |a: u32, b: u32, distance| {
            divide(u64::from(a * b) * u64::from(distance), (a + b).into())
        };
        if loss(own, theirs, gap) >= loss(weight_of(nearest)?, 1, distance) {
            return Some(nearest);
        }
        let range = |slot| slot * layout.slot()..(slot + 1) * layout.slot();
        let [freed, kept] =
            self.0.parts().1.get_disjoint_mut([range(tried), range(partner)]).ok()?;
        let (mean, weight) = kept.split_at_mut_checked(layout.features.values())?;
        absorb(mean, weight, freed, own, !number);
        freed.fill(0);
        Some(tried)
    }
}

/// A slot holds a prototype, and one byte for the number of examples that it counts for.
fn layout(model: &Model) -> Layout {
    let features = model.features();
    let fixed = size_of::<Calibration>() + features.pixels() * size_of::<U32>();
    Layout { kind: Normal::KIND, fixed, tail: 1, features }
}

fn prototypes(layout: Layout, bytes: &[u8]) -> Prototypes<'_> {
    Prototypes { shape: layout.features, bytes, pitch: layout.slot() }
}

fn weight(tail: &[u8]) -> u32 {
    tail.first().map_or(0, |&weight| weight.into())
}

fn absorb(mean: &mut [u8], tail: &mut [u8], other: &[u8], theirs: u32, example: u32) {
    let own = weight(tail);
    blend(mean, other, [own, theirs], example);
    tail.fill((own + theirs).min(MOST_WEIGHT) as u8);
}
