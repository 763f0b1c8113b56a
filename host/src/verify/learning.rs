//! Giving the same lesson to the host and a board, and comparing their states after each example.

use retinula_kernel::protocol::{MAP_CELLS, Verdict};
use retinula_kernel::{Goal, Learner, Normal};

use super::link::Link;
use super::{BoardError, LearningReport};
use crate::Result;
use crate::data::Images;
use crate::learn::Lesson;
use crate::math::flat;
use crate::progress::Bar;
use crate::rtn::Rtn;

/// Half way, the board's state is fetched, wiped and sent back. At the end it is compared byte by byte,
/// and both sides judge `images`.
pub fn compare(
    rtn: &Rtn,
    lesson: Lesson,
    images: &Images,
    spare: usize,
    link: &mut Link,
) -> Result<LearningReport> {
    let (model, wanted) = (rtn.model(), lesson.buffer_bytes(rtn)?);
    // A normal makes do with fewer prototypes.
    let can_shrink = lesson.goal != Goal::Classes && lesson.buffer_bytes.is_none();
    let needed = if can_shrink { Normal::buffer_bytes(model, 1) } else { wanted };
    if needed > spare {
        return Err(BoardError::NoRoomToLearn { needed, available: spare }.into());
    }
    let (mut buffer, mut scratch) = (vec![0; wanted.min(spare)], rtn.scratch());
    let (buffer_bytes, examples) = (buffer.len(), lesson.images.len());
    let mut learner = Learner::new(model, &mut buffer, lesson.goal)?;
    let mut report = LearningReport { examples, buffer_bytes, ..Default::default() };
    let bar = Bar::new("verifying the learning", examples + images.len());

    link.start(lesson.goal, buffer_bytes)?;
    for (example, pixels) in lesson.images.bytes.outer_iter().enumerate() {
        if example == examples / 2 {
            let saved = link.save()?;
            link.start(lesson.goal, buffer_bytes)?;
            link.restore(&saved)?;
        }
        learner.learn(&model.run(flat(&pixels), &mut scratch)?, lesson.name(example))?;
        let progress = link.learn(flat(&pixels), example, lesson.name(example))?;
        if progress.checksum != crc32fast::hash(learner.save()) {
            report.first_differing_example.get_or_insert(example);
        }
        report.cost = report.cost.max(progress.cost);
        report.stack_bytes = report.stack_bytes.max(progress.stack_bytes);
        bar.advance(1);
    }
    report.state_bytes = learner.save().len();
    report.same_state = link.save()? == learner.save();

    for pixels in images.bytes.outer_iter() {
        let mut map = [0; MAP_CELLS];
        let ours = Verdict::new(&learner, &model.run(flat(&pixels), &mut scratch)?, &mut map)?;
        report.mismatches += usize::from(!link.agrees(flat(&pixels), ours)?);
        bar.advance(1);
    }
    Ok(report)
}
