//! Learned states.

use rand::RngExt;
use retinula::Shape;
use retinula::export::with_learning;
use retinula::infer::AnyModel;
use retinula::learn::Learned;
use retinula::rtn::{Aligned, Rtn};
use retinula_kernel::protocol::{self, MAX_FRAME, Reply, Verdict};
use retinula_kernel::{Error, Learner};

use super::mutate::{mutate, one_in, pick, set};
use super::{Outcome, fuzz};
use crate::kernel::seal;
use crate::learning::{GOALS, state};
use crate::random_models::Builder;
use crate::support::{Stream, noise};

const SHAPE: Shape = Shape::new(2, 3, 1);

/// A model, and states that it has saved.
fn seed(seed: u64) -> (Rtn, Vec<Vec<u8>>) {
    let model = Builder::new(SHAPE, seed).conv(3, 1, [2, 2, 1], [1, 1], 0);
    let model = if seed.is_multiple_of(2) { model } else { model.linear(3) };
    let rtn = with_learning(&model.build(), &noise(40, SHAPE, seed), seed).unwrap();
    let cases = GOALS.into_iter().flat_map(|goal| [0, 1, 3, 12].map(|examples| (goal, examples)));
    let states = cases.map(|(goal, examples)| state(&rtn, goal, examples)).collect();
    (rtn, states)
}

fn damaged(saved: &[u8], stream: &mut Stream) -> Vec<u8> {
    let mut state = saved.to_vec();
    mutate(&mut state, 64, stream);
    if !one_in(8, stream) {
        let length = state.len();
        set(&mut state, 12, length);
    }
    if !one_in(64, stream) {
        seal(&mut state);
    }
    // Room for more, or none.
    state.resize(state.len() + *pick(&[0, 0, 1, 200], stream), 0xEE);
    state
}

/// Learns and judges as a board does.
fn go_on(rtn: &Rtn, learner: &mut Learner, stream: &mut Stream) {
    let (pixels, mut scratch) = (stream.random::<[u8; 6]>(), [0; 256]);
    let (output, name) =
        (rtn.model().run(&pixels, &mut scratch).unwrap(), pick(&["a", "b"], stream));
    match Verdict::new(learner, &output, &mut [0; _]).map(Reply::Judged) {
        Ok(reply) => assert!(protocol::encode(&reply, &mut [0; MAX_FRAME]).is_some()),
        Err(error) => assert_eq!(error, Error::TooFewExamples),
    }
    assert!(matches!(learner.learn(&output, name), Ok(()) | Err(Error::StateSize { .. })));
    if let Learner::Classes(classes) = learner {
        classes.forget(pick::<&str>(&["a", "ß", ""], stream));
    }
}

#[test]
fn a_damaged_state_is_refused_or_learns_on() {
    let seeds = Vec::from_iter((0..4).map(seed));
    fuzz("Learned state", 60_000, move |stream| {
        let (rtn, states) = pick(&seeds, stream);
        let mut state = damaged(pick::<Vec<u8>>(states, stream), stream);
        let before = one_in(256, stream).then(|| state.clone());
        let Ok(mut learner) = Learner::restore(rtn.model(), &mut state) else {
            return Outcome::Refused;
        };
        go_on(rtn, &mut learner, stream);
        let examples = learner.examples();
        learner.save();
        assert_eq!(Learner::restore(rtn.model(), &mut state).unwrap().examples(), examples);
        if let Some(state) = before {
            let learned = Learned::new(Rtn::new(Aligned::new(rtn.bytes())).unwrap(), state);
            let found = AnyModel::Learned(learned.unwrap()).predict(&noise(1, SHAPE, 0));
            use retinula::Error::{Kernel, Setting};
            assert!(matches!(found, Ok(_) | Err(Setting(_) | Kernel(Error::TooFewExamples))));
        }
        Outcome::Used
    });
}
