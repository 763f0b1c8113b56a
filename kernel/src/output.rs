use rand_core::Rng;

use crate::Anomaly;

/// What a model computed. It borrows the scratch buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Output<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) features: &'a [u8],
    pub(crate) scores: &'a [i32],
    pub(crate) logit_step: f32,
    pub(crate) error: Option<u32>,
    pub(crate) energy: Option<i32>,
}

impl<'a> Output<'a> {
    /// The last layer's output. Without a head these are the features, with 255 standing for 1.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// What the head took, or [`Self::bytes`] if there is no head. Empty if the head is the only layer.
    pub fn features(&self) -> &'a [u8] {
        self.features
    }

    /// The verdict of an anomaly head, or `None` for any other model. Its classes are `normal` and `anomaly`.
    pub fn anomaly(&self) -> Option<Anomaly<'a>> {
        let (&[threshold, score], map) = (self.scores, self.bytes.get(size_of::<[i32; 2]>()..)?)
        else {
            return None;
        };
        (!map.is_empty()).then_some(Anomaly { score, threshold, map })
    }

    /// The mean squared difference between an input and its reconstruction, in 256ths of a squared
    /// level. It is from the lowest `factor` layer or generative RBM, and `None` if there is neither.
    pub fn reconstruction_error(&self) -> Option<u32> {
        self.error
    }

    /// The free energy of the lowest generative RBM, in 256ths of a nat. Lower is likelier.
    pub fn free_energy(&self) -> Option<i32> {
        self.energy
    }

    /// One score a class; higher is likelier. Empty without a head.
    pub fn scores(&self) -> &'a [i32] {
        self.scores
    }

    /// The scores as a linear head's logits.
    pub fn logits(&self) -> impl Iterator<Item = f32> + use<'a> {
        let step = self.logit_step;
        self.scores.iter().map(move |&score| score as f32 * step)
    }

    /// The class with the highest score, the first of them on a tie. `None` without a head.
    pub fn class(&self) -> Option<usize> {
        self.top::<1>().first().copied()
    }

    /// Up to `K` classes, likeliest first.
    pub fn top<const K: usize>(&self) -> heapless::Vec<usize, K> {
        let mut best = heapless::Vec::<usize, K>::new();
        for (class, score) in self.scores.iter().enumerate() {
            let rank = best.partition_point(|&other| self.scores.get(other) >= Some(score));
            if rank < K {
                best.truncate(K - 1);
                // There is room, after the truncation.
                let _ = best.insert(rank, class);
            }
        }
        best
    }

    /// The softmax probability of a class, or 0 if there is no such class. It is computed in
    /// software, so it has the same bits on every target.
    pub fn confidence(&self, class: usize) -> f32 {
        self.softmax(class, libm::expf)
    }

    /// [`Self::confidence`] to within 0.01, from a cheaper exponential.
    #[cfg(feature = "micromath")]
    pub fn rough_confidence(&self, class: usize) -> f32 {
        // The approximation is meant for small arguments, and e^-20 is as good as 0 here.
        self.softmax(class, |logit| micromath::F32(logit.max(-20.0)).exp().0)
    }

    /// Draws the binary states of an RBM's hidden units, given a model that ends with that RBM.
    /// A unit is on with probability `byte / 255`.
    pub fn sample(&self, generator: &mut impl Rng) -> impl Iterator<Item = bool> {
        let threshold = |byte: u8| u64::from(byte) * (1 << 32) / 255;
        self.bytes.iter().map(move |&byte| u64::from(generator.next_u32()) < threshold(byte))
    }

    fn softmax(&self, class: usize, exp: impl Fn(f32) -> f32) -> f32 {
        let (Some(&own), Some(&top)) = (self.scores.get(class), self.scores.iter().max()) else {
            return 0.0;
        };
        let weight = |score: i32| exp(-(top.abs_diff(score) as f32) * self.logit_step);
        weight(own) / self.scores.iter().map(|&score| weight(score)).sum::<f32>()
    }
}
