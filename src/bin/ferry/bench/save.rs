//! `--save`: each rank's tensors, real rows only, as safetensors.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::calls::Combine;
use crate::failure::refuse;
use crate::harness::{Arrivals, Round};

pub struct Saved {
    name: String,
    dtype: Dtype,
    columns: usize,
    bytes: Vec<u8>,
}

impl Saved {
    fn new(
        rank: usize,
        name: &str,
        dtype: Dtype,
        columns: usize,
        bytes: impl Into<Vec<u8>>,
    ) -> Self {
        Self {
            name: format!("{rank}.{name}"),
            dtype,
            columns,
            bytes: bytes.into(),
        }
    }
}

pub fn dispatch(round: &Round, rank: usize, arrivals: &Arrivals) -> Result<Vec<Saved>> {
    let (shape, routes) = (round.spec.shape, &round.routes[rank]);
    let row_type = if arrivals.scales.is_some() {
        Dtype::F8_E4M3
    } else {
        Dtype::BF16
    };
    let mut saved = vec![
        Saved::new(
            rank,
            "x",
            Dtype::BF16,
            shape.hidden,
            cast_slice(round.values(rank)),
        ),
        Saved::new(
            rank,
            "topk_idx",
            Dtype::I32,
            shape.top_k,
            cast_slice(&routes.ids),
        ),
        Saved::new(
            rank,
            "topk_weights",
            Dtype::F32,
            shape.top_k,
            cast_slice(&routes.weights),
        ),
        Saved::new(
            rank,
            "recv_x",
            row_type,
            shape.hidden,
            round.real_rows(rank, arrivals.rows.view())?,
        ),
    ];
    if let Some(scales) = arrivals.scales_by_row()? {
        let words = round.real_rows(rank, scales.view())?;
        saved.push(Saved::new(
            rank,
            "recv_scales",
            Dtype::F32,
            scales.shape()[1],
            words,
        ));
    }
    Ok(saved)
}

pub fn combine(round: &Round, rank: usize, call: &Combine) -> Result<[Saved; 2]> {
    let hidden = round.spec.shape.hidden;
    let rows = call.expert_rows().context("the experts have no outputs")?;
    Ok([
        Saved::new(
            rank,
            "expert_out",
            Dtype::BF16,
            hidden,
            round.real_rows(rank, rows.view())?,
        ),
        Saved::new(
            rank,
            "combined",
            Dtype::BF16,
            hidden,
            call.sums.rows.to_vec::<u8>()?,
        ),
    ])
}

/// A file that is written beside its destination, so that a failed run leaves an old one whole.
pub struct File {
    draft: tempfile::NamedTempFile,
    path: PathBuf,
}

impl File {
    /// Finds out before the run whether the file can be written.
    pub fn reserve(path: &Path) -> Result<Self> {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        if fs::metadata(&path).is_ok_and(|existing| !existing.is_file()) {
            refuse!(
                "--save {} is not a regular file.\nGive a file name.",
                path.display()
            );
        }
        let directory = path
            .parent()
            .filter(|parent| *parent != Path::new(""))
            .unwrap_or(Path::new("."));
        let create = |draft: &Path| fs::File::create_new(draft);
        match tempfile::Builder::new()
            .prefix(".ferry-")
            .make_in(directory, create)
        {
            Ok(draft) => Ok(Self { draft, path }),
            Err(error) => refuse!(
                "--save {}: cannot write in {}: {}.",
                path.display(),
                directory.display(),
                error.kind()
            ),
        }
    }

    pub fn write<'a>(self, tensors: impl Iterator<Item = &'a Saved>) -> Result<()> {
        let view = |saved: &'a Saved| {
            let rows = saved.bytes.len() * 8 / saved.dtype.bitsize() / saved.columns;
            Ok((
                &saved.name,
                TensorView::new(saved.dtype, vec![rows, saved.columns], &saved.bytes)?,
            ))
        };
        let views = tensors.map(view).collect::<Result<Vec<_>>>()?;
        let write = || -> Result<()> {
            let permissions = self.draft.as_file().metadata()?.permissions();
            safetensors::serialize_to_file(views, None, self.draft.path())?;
            fs::set_permissions(self.draft.path(), permissions)?;
            Ok(self.draft.into_temp_path().persist(&self.path)?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
