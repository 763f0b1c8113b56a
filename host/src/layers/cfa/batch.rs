//! Batch VB and Gibbs sampling, which hold the weights of all their images.

use ndarray::{Array1, Array2, Axis, arr0, s};

use super::learner::Learner;
use super::{Cfa, Inference};
use crate::Result;
use crate::data::Source;
use crate::factor::convolve::Bank;
use crate::factor::group::{deinterleave, interleave};
use crate::factor::vb::Posterior;
use crate::factor::{Dictionary, Group, gibbs};
use crate::math::random::Key;
use crate::math::{self, simd};
use crate::ranks::Purpose;
use crate::tensors::{Share, Tensors};
use crate::train::Session;

pub fn train(settings: &Cfa, inputs: &dyn Source, session: &mut Session) -> Result<()> {
    let (epochs, count, key) = (settings.epochs(), settings.images(), session.key().named("batch"));
    if session.tensors().has("switches") && session.errors().len() == epochs {
        return Ok(());
    }
    // A finished layer has not kept its images' weights, so more epochs mean a new start. So does
    // another burn-in.
    let burn_in = session.tensors().get("chain.burn_in", ()).map(|epochs| epochs[()] as usize);
    let is_same = |burn_in| settings.inference == Inference::Vb || burn_in == settings.burn_in();
    let mut run = match burn_in.is_ok_and(is_same) {
        true => Run::resume(
            Learner::load(settings, session.tensors(), inputs.shape(), count)?
                .among(session.ranks()),
            session.tensors(),
        )?,
        false => {
            let mut learner = Learner::start(settings, inputs, session)?;
            if epochs == 0 {
                return learner.finish_on(inputs, session.tensors());
            }
            learner.dictionary.images = count;
            Run::new(learner, inputs, key.named("images"))?
        }
    };

    let bar = session.bar(epochs.saturating_sub(run.learner.steps));
    session
        .expect_checkpoints_of(run.groups.iter().map(|group| size_of_val(&*group.weights)).sum());
    while run.learner.steps < epochs {
        let epoch = run.learner.steps;
        let objective = match settings.inference {
            Inference::Gibbs => {
                let likelihood = gibbs::step(&mut run.chain, &mut run.groups, key.at(epoch));
                run.collect(likelihood / count as f64, epoch >= settings.burn_in())
            }
            _ => {
                let mut posterior = Posterior::refine(&run.chain, std::mem::take(&mut run.groups));
                posterior.learn(&mut run.chain);
                let bound = posterior.bound(&run.chain) / count as f64;
                run.groups = posterior.groups;
                run.keep();
                bound as f32
            }
        };
        run.objectives.push(objective);
        run.learner.steps += 1;
        let error = run.learner.mean_squared_error(&run.groups);
        session.errors().push(error);
        session.record(epoch + 1, Some(objective), |images| run.learner.error(images))?;
        bar.describe(format!("error {error:.4}"));
        bar.advance(1);
        session.checkpoint(|tensors| run.store(tensors))?;
    }

    let Run { learner, switches, counts, objectives, .. } = run;
    learner.report(session);
    learner.finish(switches, session.tensors());
    session.tensors().set("objectives", Array1::from(objectives));
    if settings.inference == Inference::Gibbs {
        session.tensors().set("counts", counts);
    }
    Ok(())
}

struct Run {
    /// Has the state to keep: VB's latest, or the likeliest sample that has been collected.
    learner: Learner,
    switches: Array2<f32>,
    likelihood: f32,
    /// The current state.
    chain: Dictionary,
    groups: Vec<Group>,
    /// For each number of used filters, the collected samples that had it.
    counts: Array1<f32>,
    /// The bound or log-likelihood an image, after each epoch.
    objectives: Vec<f32>,
}

impl Run {
    fn new(learner: Learner, inputs: &dyn Source, key: Key) -> Result<Self> {
        let mut groups = Vec::new();
        let Learner { dictionary, .. } = &learner;
        let (chosen, own) =
            (key.sample(inputs.len(), dictionary.images), dictionary.own_images(dictionary.images));
        for part in math::split(chosen.len(), 1024) {
            let [start, end] =
                [own.start, own.end].map(|image| image.clamp(part.start, part.end) - part.start);
            if start < end {
                let rows = learner
                    .examples(&inputs.fetch(&chosen[part.clone()])?, key.at(chosen[part.start]));
                groups.extend(
                    Posterior::infer_all(dictionary, rows.slice(s![start..end, ..])).groups,
                );
            }
        }
        Ok(Self {
            switches: learner.switches(&groups),
            likelihood: f32::MIN,
            chain: learner.dictionary.clone(),
            groups,
            counts: Array1::zeros(learner.dictionary.truncation + 1),
            objectives: Vec::new(),
            learner,
        })
    }

    fn keep(&mut self) {
        self.learner.dictionary = self.chain.clone();
        self.learner.used = self.chain.used();
        self.switches = self.learner.switches(&self.groups);
    }

    fn collect(&mut self, likelihood: f64, is_past_burn_in: bool) -> f32 {
        let likelihood = likelihood as f32;
        if likelihood > self.likelihood {
            self.keep();
        }
        if is_past_burn_in {
            self.counts[self.chain.used().len()] += 1.0;
            self.likelihood = self.likelihood.max(likelihood);
        }
        likelihood
    }

    /// One image a row, so that other ranks, or a machine with other vectors, can go on.
    fn store(&self, tensors: &mut Tensors) {
        self.learner.store(tensors);
        self.chain.store(tensors, "chain.");
        let own = self.chain.own_images(self.chain.images);
        let share = Share { first: own.start, total: self.chain.images };
        for (name, length, map) in per_image(&self.chain) {
            let mut rows = Array2::zeros((own.len(), length));
            for (mut rows, group) in
                rows.axis_chunks_iter_mut(Axis(0), simd::lanes()).zip(&self.groups)
            {
                rows.assign(&deinterleave(map(group), group.count));
            }
            tensors.set_share(name, rows, share, self.chain.ranks);
        }
        tensors.set("chain.burn_in", arr0(self.learner.settings.burn_in() as f32));
        tensors.set("best_switches", self.switches.clone());
        tensors.set("best_likelihood", arr0(self.likelihood));
        tensors.set("counts", self.counts.clone());
        tensors.set("objectives", Array1::from(self.objectives.clone()));
    }

    fn resume(learner: Learner, tensors: &mut Tensors) -> Result<Self> {
        let mut chain = learner.dictionary.clone();
        chain.restore(tensors, "chain.", chain.len())?;
        let (bank, own) = (Bank::new(chain.filters.view()), chain.own_images(chain.images));
        let [weights, residuals, switches, noise] = per_image(&chain).map(|(name, length, _)| {
            tensors.take_rows(
                name,
                (chain.images, length),
                own.clone(),
                chain.ranks.sending(Purpose::Files),
            )
        });
        let (weights, residuals, switches, noise) = (weights?, residuals?, switches?, noise?);
        let groups = math::split(own.len(), simd::lanes()).into_iter().map(|part| {
            let mut group = Group::new(&chain, &bank, residuals.slice(s![part.clone(), ..]));
            group.weights = interleave(weights.slice(s![part.clone(), ..]));
            group
                .switches
                .slice_mut(s![.., ..part.len()])
                .assign(&switches.slice(s![part.clone(), ..]).t());
            group.precision.slice_mut(s![..part.len()]).assign(&noise.slice(s![part, 0]));
            group
        });
        let groups: Vec<Group> = groups.collect();
        let run = Self {
            switches: tensors.take("best_switches", learner.switches(&groups).dim())?,
            likelihood: tensors.take("best_likelihood", ())?[()],
            counts: tensors.take("counts", chain.truncation + 1)?,
            objectives: tensors.take("objectives", learner.steps)?.to_vec(),
            learner,
            chain,
            groups,
        };
        tensors.0.retain(|name, _| !name.starts_with("chain."));
        Ok(run)
    }
}

type Map = fn(&Group) -> &[f32];

/// What a checkpoint has of each image: a tensor's name, the length of its rows, and where a group has them.
fn per_image(chain: &Dictionary) -> [(&'static str, usize, Map); 4] {
    [
        ("chain.weights", chain.geometry.corners.len() * chain.slots(), |group| &group.weights),
        ("chain.residuals", chain.geometry.input.values(), |group| &group.residual),
        ("chain.switches", chain.slots(), |group| math::flat(&group.switches)),
        ("chain.noise", 1, |group| math::flat(&group.precision)),
    ]
}
