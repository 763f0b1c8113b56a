//! A model of either kind. It never changes: training, fitting and exporting each give a new one.

use std::path::PathBuf;
use std::sync::Arc;

use numpy::{Element, IntoPyArray, PyArray1, PyArray2, ToPyArray};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use retinula::budget::Job;
use retinula::data::{Images, Values};
use retinula::fit::{self, HeadKind};
use retinula::infer::{AnyModel, is_integer_model};
use retinula::model::Model as Float;
use retinula::progress::Bar;
use retinula::recipe::Recipe;
use retinula::rtn::{Aligned, Rtn};
use retinula::{Error, Result, train};
use serde_json::json;

use crate::array::{Data, Output};
use crate::call::{exception, run, run_unless};
use crate::options::{Classes, Exporting, Fitting, RecipeSource};

type Vector<'py, T> = Bound<'py, PyArray1<T>>;

#[pyclass(frozen, module = "retinula._native")]
pub struct Model(Arc<Forms>);

struct Forms {
    float: Option<Float>,
    runner: AnyModel,
    /// What answers, if the runner would have to be exported for each call.
    predictor: Option<AnyModel>,
}

impl Forms {
    fn float(&self, purpose: &str) -> Result<&Float> {
        let problem = || format!("{purpose} needs the float model (.safetensors)");
        self.float.as_ref().ok_or_else(|| Error::Setting(problem()))
    }

    fn rtn(&self) -> Option<&Rtn> {
        if let AnyModel::Integer(rtn) = &self.runner { Some(rtn) } else { None }
    }
}

impl Model {
    fn of_float(model: Float) -> Result<Self> {
        let runner = AnyModel::Float(model.network()?);
        let predictor = || AnyModel::Float(model.network()?).into_predictor();
        let predictor = runner.map_shape().map(|_| predictor()).transpose()?;
        Ok(Self(Arc::new(Forms { float: Some(model), runner, predictor })))
    }

    fn of_rtn(rtn: Rtn) -> Self {
        Self(Arc::new(Forms { float: None, runner: AnyModel::Integer(rtn), predictor: None }))
    }

    /// A new matrix of features, of which `write` fills the first values and counts them.
    fn matrix<'py, T: Element + 'static>(
        &self,
        py: Python<'py>,
        data: Data,
        write: fn(Values, &mut [T]) -> Result<usize>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (forms, features) = (self.0.clone(), self.0.runner.feature_count());
        let (array, mut output) = Output::new(py, [data.count, features])?;
        run_unless(py, data.is_few(), move || {
            let bar = Bar::new("computing features", data.count);
            data.each(forms.runner.input(), |first, images| {
                let mut start = first * features;
                forms.runner.features(&images, &bar, |values| {
                    write(values, &mut output.values()[start..]).map(|count| start += count)
                })
            })
        })?;
        Ok(array)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn from_bytes(py: Python, bytes: &[u8], is_integer: bool) -> PyResult<Self> {
        let bytes = Aligned::new(bytes);
        run(py, move || match is_integer {
            true => Rtn::new(bytes).map(Self::of_rtn),
            false => Self::of_float(Float::from_bytes(&bytes)?),
        })
    }

    /// For `pickle`.
    fn __getnewargs__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyBytes>, bool) {
        let integer = || self.0.rtn().expect("one kind or the other").bytes().to_vec();
        let bytes = self.0.float.as_ref().map_or_else(integer, Float::to_bytes);
        (PyBytes::new(py, &bytes), self.is_integer())
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        run(py, move || match is_integer_model(&path)? {
            true => Rtn::load(&path).map(Self::of_rtn),
            false => Self::of_float(Float::load(&path)?),
        })
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let forms = self.0.clone();
        run(py, move || match forms.rtn() {
            Some(rtn) => rtn.save(&path),
            None => forms.float("saving")?.save(&path),
        })
    }

    #[staticmethod]
    fn train(py: Python, data: Data, recipe: Option<RecipeSource>, seed: u64) -> PyResult<Self> {
        run(py, move || {
            let recipe = recipe.as_ref().map(RecipeSource::read).transpose()?;
            let (images, input) = data.for_training(recipe.as_ref())?;
            let recipe = recipe.unwrap_or_else(|| Recipe::default_for(input.shape));
            let options = train::Options { seed, ..Default::default() };
            Self::of_float(train::train(&*images, input, &recipe, options)?)
        })
    }

    fn update(&self, py: Python, data: Data, recipe: RecipeSource) -> PyResult<Self> {
        let forms = self.0.clone();
        run(py, move || {
            let model = forms.float("learning on")?.clone();
            let images = data.images(model.input)?;
            Self::of_float(train::update(model, &images, &recipe.read()?)?)
        })
    }

    /// Also gives the report, as JSON.
    fn fit(
        &self,
        py: Python,
        data: Data,
        labels: Option<Classes>,
        unlabelled: Option<Data>,
        keywords: Fitting,
    ) -> PyResult<(Self, String)> {
        let (forms, options) = (self.0.clone(), keywords.options()?);
        let labels = labels.map(|labels| labels.of(&data)).transpose()?;
        run(py, move || {
            let mut model = forms.float("fitting a head")?.clone();
            let pool = unlabelled.map(|pool| pool.images(model.input)).transpose()?;
            let options = fit::Options { unlabelled: pool.as_ref(), ..options };
            let images = data.images(model.input)?;
            let report = match (labels, options.head == HeadKind::Anomaly) {
                (None, true) => fit::fit_normal(&mut model, &images, options)?,
                (Some(labels), false) => fit::fit(&mut model, &images, &labels, options)?,
                _ => {
                    let rule = "a classifier needs labels, and an anomaly head takes none";
                    return Err(Error::Setting(rule.into()));
                }
            };
            Ok((Self::of_float(model)?, json!(report).to_string()))
        })
    }

    /// Also gives what was given up for the budget, as JSON.
    fn export(
        &self,
        py: Python,
        calibration: Option<Data>,
        labels: Option<Classes>,
        learning: Option<Data>,
        keywords: Exporting,
    ) -> PyResult<(Self, String)> {
        let (forms, budget, options) = (self.0.clone(), keywords.budget()?, keywords.options()?);
        let labels = labels.zip(calibration.as_ref()).map(|(labels, data)| labels.of(data));
        let labels = labels.transpose()?;
        run(py, move || {
            let model = forms.float("exporting")?;
            let read = |data: Option<Data>| data.map(|data| data.images(model.input)).transpose();
            let (mut network, images, learning) =
                (model.network()?, read(calibration)?, read(learning)?);
            labels.iter().try_for_each(|labels| labels.indices_in(&network.classes).map(drop))?;
            images.iter().for_each(|images| network.calibrate(images));
            let job = Job {
                network: &network,
                budget,
                options,
                images: images.as_ref(),
                labels: labels.as_ref(),
                learning: learning.as_ref(),
                false_alarms: model.head.as_ref().and_then(|head| head.false_alarms),
                seed: keywords.seed,
            };
            job.run().map(|(rtn, report)| (Self::of_rtn(rtn), json!(report).to_string()))
        })
    }

    fn features<'py>(&self, py: Python<'py>, data: Data) -> PyResult<Bound<'py, PyAny>> {
        self.matrix(py, data, |values, output| match values {
            Values::Bytes(bytes) => Ok(convert(bytes, output, Images::float)),
            Values::Floats(floats) => Ok(convert(floats, output, |float| float)),
            Values::Doubles(doubles) => Ok(convert(doubles, output, |double| double as f32)),
        })
    }

    fn feature_bytes<'py>(&self, py: Python<'py>, data: Data) -> PyResult<Bound<'py, PyAny>> {
        self.matrix(py, data, |values, output| match values {
            Values::Bytes(bytes) => Ok(convert(bytes, output, |byte| byte)),
            _ => Err(Error::Setting("features as bytes need the integer model (.rtn)".into())),
        })
    }

    /// Each image's class and score.
    fn predict<'py>(
        &self,
        py: Python<'py>,
        data: Data,
    ) -> PyResult<(Vector<'py, usize>, Vector<'py, f32>)> {
        let forms = self.0.clone();
        let answers = run_unless(py, data.is_few(), move || {
            let model = forms.predictor.as_ref().unwrap_or(&forms.runner);
            let bar = Bar::new("predicting", data.count);
            data.collect(model.input(), |images| {
                let found = model.predict_part(&images, &bar)?.into_iter();
                Ok(found.map(|answer| (answer.class, answer.score)).collect())
            })
        })?;
        let (classes, scores): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
        Ok((classes.into_pyarray(py), scores.into_pyarray(py)))
    }

    fn score_samples<'py>(&self, py: Python<'py>, data: Data) -> PyResult<Vector<'py, f64>> {
        let forms = self.0.clone();
        let scores = run_unless(py, data.is_few(), move || {
            let model = forms.float("scoring samples")?;
            data.collect(model.input, |images| Ok(model.scores(&images)?.to_vec()))
        });
        Ok(scores?.into_pyarray(py))
    }

    /// The lowest weights and biases, for inputs that are not centred.
    fn first_map<'py>(
        &self,
        py: Python<'py>,
    ) -> Option<(Bound<'py, PyArray2<f32>>, Vector<'py, f32>)> {
        let AnyModel::Float(network) = &self.0.runner else { return None };
        let map = network.first_map()?;
        let bias = &map.bias - map.weights.dot(&map.centre);
        Some((map.weights.to_pyarray(py), bias.into_pyarray(py)))
    }

    /// What `retinula inspect --json` prints.
    fn summary(&self, py: Python) -> PyResult<String> {
        let forms = self.0.clone();
        run(py, move || Ok(json!(forms.runner.summary()?).to_string()))
    }

    /// The metadata of the float model's file, as JSON.
    fn description(&self) -> PyResult<String> {
        let model = self.0.float("a recipe").map_err(exception)?;
        Ok(serde_json::to_string(model).expect("plain data"))
    }

    #[getter]
    fn is_integer(&self) -> bool {
        self.0.float.is_none()
    }

    #[getter]
    fn input_shape(&self) -> (u32, u32, u32) {
        let shape = self.0.runner.input().shape;
        (shape.height, shape.width, shape.channels)
    }

    #[getter]
    fn feature_count(&self) -> usize {
        self.0.runner.feature_count()
    }

    #[getter]
    fn classes(&self) -> Vec<String> {
        self.0.runner.classes()
    }
}

/// Fills the first of `output`, and gives their number.
fn convert<A: Copy, B>(
    values: numpy::ndarray::ArrayD<A>,
    output: &mut [B],
    map: impl Fn(A) -> B,
) -> usize {
    let values = values.as_standard_layout();
    let pairs = output.iter_mut().zip(values.as_slice().expect("row-major order"));
    pairs.for_each(|(to, &from)| *to = map(from));
    values.len()
}
