//! Finding the plans that fit, and the best of them.

use std::borrow::Cow;

use indicatif::HumanCount;

use super::judge::Judge;
use super::ranking::Ranking;
use super::stand_ins::stand_ins;
use super::{Budget, Job, Plan, coarse, narrow};
use crate::data::Images;
use crate::export::generative_stages;
use crate::network::{Network, Stage};
use crate::progress::Bar;
use crate::quantize::Bits;
use crate::{Core, Error, Result};

/// One stage is tried with this many times the loss of the others, and with as many times less.
const TILT: f32 = 3.0;
/// The halvings in the search for the loss at which a model fits.
const HALVINGS: usize = 12;
/// A stage gets 4 bits only if it has this share of all weights.
const LEAST_COARSE_SHARE: f32 = 0.05;

pub struct Search<'a> {
    job: &'a Job<'a>,
    /// For each stage that can lose units.
    rankings: Vec<Option<Ranking>>,
    /// The stages before this one run both ways, and stay as they are.
    first_free: usize,
}

impl<'a> Search<'a> {
    pub fn new(job: &'a Job) -> Result<Self> {
        let is_detector = matches!(job.network.stages.last(), Some((_, Stage::Anomaly(_))));
        if is_detector && job.images.is_none() {
            let advice = "a smaller anomaly model needs a new threshold; give normal images with --calibrate";
            return Err(Error::Setting(advice.into()));
        }
        let first_free = if job.options.generative { generative_stages(job.network)? } else { 0 };
        let images = job.images.map_or_else(|| Cow::Owned(stand_ins(job.network)), Cow::Borrowed);
        let rank = |stage| {
            let is_safe = job.images.is_some() || Ranking::needs_no_refit(job.network, stage);
            (stage >= first_free && is_safe).then(|| Ranking::new(job.network, stage, &images))?
        };
        Ok(Self { job, rankings: (0..job.network.stages.len()).map(rank).collect(), first_free })
    }

    /// The widest plan for each choice of bits and passes. It fails, with the least sizes, if none fits.
    pub fn plans(&self) -> Result<Vec<Plan>> {
        let Budget { flash, ram, bits } = self.job.budget;
        let (mut plans, mut choices) = (Vec::new(), Vec::new());
        // As a last resort, small stages get 4 bits too.
        for bits in [bits].into_iter().chain(bits.is_none().then_some(Some(Bits::Four))) {
            for choice in self.choices(bits) {
                plans.extend(self.widest(&choice, None)?);
                // What is enough at full width is not improved on by giving up more.
                if plans.last() == Some(&choice) {
                    break;
                }
                choices.push(choice);
            }
            if !plans.is_empty() {
                return Ok(plans);
            }
        }
        let sizes = choices.iter().map(|choice| self.size(&self.with_loss(choice, f32::MAX, None)));
        let sizes = sizes.collect::<Result<Vec<_>>>()?.into_iter();
        // Of the smallest models, the one to name is within the budget in one respect, if any is.
        let excess = |size: &[u64; 2]| {
            let over =
                |found: u64, limit: Option<u64>| found.saturating_sub(limit.unwrap_or(u64::MAX));
            over(size[0], flash) + over(size[1], ram)
        };
        let [flash, ram] = sizes.min_by_key(excess).expect("a choice").map(HumanCount);
        let advice = match self.job.images {
            None => "with --calibrate DATA, more may be dropped",
            Some(_) if self.first_free > 0 => "without --generative, more may be dropped",
            Some(_) if self.job.options.target == Some(Core::CortexM55) => {
                "smaller images or another --target may shrink it further"
            }
            Some(_) => "a model for smaller images, or with more pooling, would be smaller",
        };
        Err(Error::Setting(format!(
            "the model cannot fit: at its smallest it needs {flash} bytes of flash and {ram} of RAM; {advice}"
        )))
    }

    /// Plans of full width, from the one that gives up least.
    fn choices(&self, bits: Option<Bits>) -> Vec<Plan> {
        let Job { network, budget, images, .. } = self.job;
        let weights =
            |stage: usize| network.stages[stage].1.coarse_map().map(|map| map.weights.len());
        let mut stages = Vec::from_iter(
            (self.first_free..network.stages.len()).filter(|&s| weights(s).is_some()),
        );
        stages.sort_by_key(|&stage| std::cmp::Reverse(weights(stage)));
        let all = stages.iter().filter_map(|&stage| weights(stage)).sum::<usize>() as f32;
        let is_large = |&stage: &usize| weights(stage) >= Some((LEAST_COARSE_SHARE * all) as usize);
        let counts = match (bits, budget.flash) {
            (Some(Bits::Four), _) => stages.len()..=stages.len(),
            (None, Some(_)) => 0..=stages.partition_point(is_large),
            _ => 0..=0,
        };

        let has_passes =
            images.is_some() && network.stages.iter().any(|(_, s)| narrow::is_coded(s));
        let widths =
            Vec::from_iter(self.rankings.iter().map(|r| r.as_ref().map_or(0, Ranking::units)));
        let passes = [false].into_iter().chain(has_passes.then_some(true));
        let pairs =
            passes.flat_map(|is_one_pass| counts.clone().map(move |count| (is_one_pass, count)));
        let plan = |(is_one_pass, count): (bool, usize)| Plan {
            widths: widths.clone(),
            coarse: stages[..count].to_vec(),
            is_one_pass,
        };
        pairs.map(plan).collect()
    }

    /// The widest plan that fits with another's bits and passes. All stages lose alike, but for a tilt.
    fn widest(&self, like: &Plan, tilt: Option<(usize, f32)>) -> Result<Option<Plan>> {
        let fits = |plan: &Plan| self.size(plan).map(|size| self.job.budget.allows(size));
        if fits(like)? && tilt.is_none() {
            return Ok(Some(like.clone()));
        }
        let mut plan = self.with_loss(like, f32::MAX, tilt);
        if !fits(&plan)? {
            return Ok(None);
        }
        let (mut low, mut high) = (0.0f32, TILT.cbrt());
        for _ in 0..HALVINGS {
            let middle = (low + high) / 2.0;
            let trial = self.with_loss(like, middle.powi(3), tilt);
            match trial == plan || fits(&trial)? {
                true => (plan, high) = (trial, middle),
                false => low = middle,
            }
        }
        // A stage may have had no part in the memory that ran out.
        for (stage, ranking) in self.rankings.iter().enumerate() {
            let mut too_wide = ranking.as_ref().map_or(0, Ranking::units) + 1;
            while plan.widths[stage] + 1 < too_wide {
                let mut trial = plan.clone();
                trial.widths[stage] = (plan.widths[stage] + too_wide) / 2;
                match fits(&trial)? {
                    true => plan = trial,
                    false => too_wide = trial.widths[stage],
                }
            }
        }
        Ok(Some(plan))
    }

    /// The narrowest plan in which no stage loses more than this.
    fn with_loss(&self, like: &Plan, loss: f32, tilt: Option<(usize, f32)>) -> Plan {
        let width = |(stage, ranking): (usize, &Option<Ranking>)| {
            let tilt = tilt.filter(|tilt| tilt.0 == stage).map_or(1.0, |tilt| tilt.1);
            ranking.as_ref().map_or(0, |ranking| ranking.width_for(loss * tilt))
        };
        Plan { widths: self.rankings.iter().enumerate().map(width).collect(), ..like.clone() }
    }

    /// The plan, and those in which one stage loses more or less than the others.
    pub fn tilted(&self, plan: Plan) -> Result<Vec<Plan>> {
        let mut stages =
            Vec::from_iter((0..self.rankings.len()).filter(|&s| self.rankings[s].is_some()));
        // Tilting the last would be tilting the others the other way.
        stages.pop();
        let mut plans = vec![plan.clone()];
        for tilt in stages.into_iter().flat_map(|stage| [(stage, TILT), (stage, TILT.recip())]) {
            plans.extend(self.widest(&plan, Some(tilt))?.filter(|new| !plans.contains(new)));
        }
        Ok(plans)
    }

    fn size(&self, plan: &Plan) -> Result<[u64; 2]> {
        let network = narrow::narrowed(self.job.network, &self.kept(plan), plan.is_one_pass);
        self.job.final_size(&self.job.export(&network, plan)?)
    }

    /// Whether each stage keeps each of its units. It is empty for a stage that has none to drop.
    fn kept(&self, plan: &Plan) -> Vec<Vec<bool>> {
        let kept =
            |(ranking, &width): (&Option<Ranking>, _)| ranking.as_ref().map(|r| r.kept(width));
        self.rankings.iter().zip(&plan.widths).map(kept).map(Option::unwrap_or_default).collect()
    }

    /// A guess for want of images. Rounding hurts most in filters, whose weights largely cancel.
    pub fn likely_loss(&self, plan: &Plan) -> f32 {
        let dropped = self.rankings.iter().zip(&plan.widths);
        let rounded = plan.coarse.iter().map(|&stage| match self.job.network.stages[stage].1 {
            Stage::Conv(_) => 0.2,
            _ => 0.02,
        });
        dropped
            .filter_map(|(ranking, &width)| Some(ranking.as_ref()?.loss(width)))
            .chain(rounded)
            .sum()
    }

    /// The plan's network, with what is left of the old head. Without images, that is final.
    pub fn build(&self, plan: &Plan, images: Option<&Images>) -> Network {
        let (mut whole, kept) = (self.job.network.clone(), self.kept(plan));
        for (ranking, kept) in self.rankings.iter().zip(&kept) {
            ranking.iter().for_each(|ranking| ranking.make_up_for(kept, &mut whole));
        }
        let mut network = narrow::narrowed(&whole, &kept, plan.is_one_pass);
        let mut is_changed = plan.is_one_pass;
        for (stage, kept) in kept.iter().enumerate() {
            is_changed |= kept.contains(&false);
            if let Some(images) =
                images.filter(|_| is_changed && narrow::is_coded(&whole.stages[stage].1))
            {
                narrow::recalibrate(&mut network, stage, images);
            }
            let is_refitted =
                images.is_some() && matches!(network.stages[stage].1, Stage::Linear(_));
            if plan.coarse.contains(&stage) && !is_refitted {
                coarse::round(&mut network, stage, images);
            }
        }
        network
    }

    /// The plan that does best after a short refit.
    pub fn best(&self, judge: &Judge, mut plans: Vec<Plan>) -> Result<Plan> {
        let (bar, mut best) = (Bar::new("trying smaller models", plans.len()), (f64::MIN, 0));
        for (index, plan) in plans.iter().enumerate().filter(|_| plans.len() > 1) {
            let rtn = judge.complete(self.build(plan, Some(&judge.sample)), plan, false)?;
            let merit = judge.merit(&rtn)?;
            best = if merit > best.0 { (merit, index) } else { best };
            bar.advance(1);
        }
        Ok(plans.swap_remove(best.1))
    }
}
