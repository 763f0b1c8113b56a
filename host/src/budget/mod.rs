//! Making a model fit a chip's flash and RAM, at the least cost in accuracy.
//!
//! A plan says how many units each stage keeps, which stages get 4-bit weights, and whether factor
//! coding stops after one pass. `ranking` orders each stage's units, and `narrow` cuts a network down to
//! the first of them. For each choice of bits and passes, `search` finds the widest plan that fits.
//! `judge` then builds those plans, with weights from `coarse` and a new head, and keeps the best.
//! `checks` refuses images that would mislead it.

mod checks;
mod coarse;
mod judge;
mod narrow;
mod ranking;
mod report;
mod search;
mod size;
mod stand_ins;

use self::judge::Judge;
pub use self::report::{Change, Measure, Quality, Report};
use self::search::Search;
pub use self::size::byte_count;
use crate::data::{Images, Labels};
use crate::export::{self, export_with, with_learning};
use crate::network::Network;
use crate::quantize::Bits;
use crate::rtn::Rtn;
use crate::{Error, Result, fit};

/// What a model may take. Where nothing is set, there is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    /// The length of the file.
    pub flash: Option<u64>,
    /// The length of the scratch buffer.
    pub ram: Option<u64>,
    /// The bits of all weights. If unset, a stage gets 4 only where that is the best way to fit.
    pub bits: Option<Bits>,
}

/// A network to export within a budget.
pub struct Job<'a> {
    /// The whole model.
    pub network: &'a Network,
    /// What it may take.
    pub budget: Budget,
    /// How to export it. The search chooses [`export::Options::coarse`].
    pub options: export::Options,
    /// Images like those that it will see. They rank its units, refit its head and measure the cost. For
    /// an anomaly head they are normal ones.
    pub images: Option<&'a Images>,
    /// Their labels, if they have any.
    pub labels: Option<&'a Labels>,
    /// The images for [`with_learning`], if it is to learn classes.
    pub learning: Option<&'a Images>,
    /// The rate that an anomaly head was fitted for.
    pub false_alarms: Option<f64>,
    /// The seed of all random choices.
    pub seed: u64,
}

/// A smaller model.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Plan {
    /// For each stage: its filters, units or prototypes, or 0 if it has none to drop.
    widths: Vec<usize>,
    coarse: Vec<usize>,
    is_one_pass: bool,
}

impl Budget {
    /// Fails unless a model is within the budget.
    pub fn check(&self, rtn: &Rtn) -> Result<()> {
        let limits = [("flash", self.flash), ("RAM", self.ram)];
        limits.into_iter().zip(size(rtn)).try_for_each(|((memory, limit), found)| {
            let what = format!("bytes of {memory} that the model needs");
            Error::check_limit(what, found, limit.unwrap_or(u64::MAX))
        })
    }

    fn allows(&self, [flash, ram]: [u64; 2]) -> bool {
        self.flash.is_none_or(|limit| flash <= limit) && self.ram.is_none_or(|limit| ram <= limit)
    }
}

impl Job<'_> {
    /// The most accurate model that was found within the budget, and what was given up for it, if anything.
    pub fn run(&self) -> Result<(Rtn, Option<Report>)> {
        let whole = export_with(self.network, &self.options)?;
        if self.budget.bits != Some(Bits::Four) && self.budget.allows(self.final_size(&whole)?) {
            return Ok((self.finish(whole)?, None));
        }
        let search = Search::new(self)?;
        let mut plans = search.plans()?;
        let Some(images) = self.images else {
            plans.sort_by(|a, b| search.likely_loss(a).total_cmp(&search.likely_loss(b)));
            let rtn = self.export(&search.build(&plans[0], None), &plans[0])?;
            return Ok((self.finish(rtn)?, Some(Report::new(self.network, &plans[0], None))));
        };

        let judge = Judge::new(self, &whole, images)?;
        let best = search.best(&judge, plans)?;
        let best = search.best(&judge, search.tilted(best)?)?;
        let rtn = judge.complete(search.build(&best, Some(&judge.sample)), &best, true)?;
        let report = Report::new(self.network, &judge.feasible(best), Some(judge.quality(&rtn)?));
        Ok((self.finish(rtn)?, Some(report)))
    }

    fn export(&self, network: &Network, plan: &Plan) -> Result<Rtn> {
        export_with(
            network,
            &export::Options { coarse: plan.coarse.clone(), ..self.options.clone() },
        )
    }

    fn finish(&self, rtn: Rtn) -> Result<Rtn> {
        let learning = self.learning.map(|images| with_learning(&rtn, images, self.seed));
        let rtn = learning.unwrap_or(Ok(rtn))?;
        self.budget.check(&rtn).map(|()| rtn)
    }

    /// The flash and RAM of a model once it is finished, or a little more.
    fn final_size(&self, rtn: &Rtn) -> Result<[u64; 2]> {
        let [flash, ram] = size(rtn);
        let basis = self.learning.map_or(Ok(0), |images| fit::most_basis_bytes(rtn, images))?;
        Ok([flash + basis, ram])
    }
}

fn size(rtn: &Rtn) -> [u64; 2] {
    [rtn.bytes().len() as u64, rtn.model().scratch_bytes() as u64]
}
