//! Unset tensors from torch's allocator, with where each lies.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::Object;
use crate::matrix::Matrix;
use crate::torch::Torch;

pub struct Allocator<'a, 'py> {
    pub torch: &'py Torch,
    pub device: &'a Object<'py>,
    /// It takes no device, so a GPU has one only while it is torch's current one.
    shortcut: Option<&'py Py<PyAny>>,
}

impl<'a, 'py> Allocator<'a, 'py> {
    pub fn on(device: &'a Object<'py>, gpu: Option<usize>) -> PyResult<Self> {
        let py = device.py();
        let torch = Torch::get(py)?;
        let shortcut = match (gpu, &torch.current_gpu) {
            (None, _) => torch.empty_on_cpu.as_ref(),
            (Some(gpu), Some(current)) if current.bind(py).call0()?.extract::<usize>()? == gpu => {
                torch.empty_on_gpu.as_ref()
            }
            _ => None,
        };
        Ok(Self {
            torch,
            device,
            shortcut,
        })
    }

    pub fn list(&self, dtype: &Object<'py>, len: usize) -> PyResult<(Object<'py>, Matrix)> {
        self.empty(dtype, &[len], &[1], [len, 1])
    }

    pub fn matrix(
        &self,
        dtype: &Object<'py>,
        shape: [usize; 2],
    ) -> PyResult<(Object<'py>, Matrix)> {
        self.empty(dtype, &shape, &[shape[1], 1], shape)
    }

    /// If `transposed`, each slab is column-major.
    pub fn slabs(
        &self,
        dtype: &Object<'py>,
        sizes @ [slabs, rows, columns]: [usize; 3],
        transposed: bool,
    ) -> PyResult<(Object<'py>, Matrix)> {
        let (steps, shape) = match transposed {
            true => ([rows * columns, 1, rows], [slabs * columns, rows]),
            false => ([rows * columns, columns, 1], [slabs * rows, columns]),
        };
        self.empty(dtype, &sizes, &steps, shape)
    }

    /// `shape` is that of the same elements as a contiguous matrix.
    fn empty(
        &self,
        dtype: &Object<'py>,
        sizes: &[usize],
        steps: &[usize],
        shape: [usize; 2],
    ) -> PyResult<(Object<'py>, Matrix)> {
        let py = dtype.py();
        let (sizes, steps) = (PyTuple::new(py, sizes)?, PyTuple::new(py, steps)?);
        let tensor = match self.shortcut {
            Some(empty) => empty.bind(py).call1((sizes, steps, dtype))?,
            None => {
                let options = PyDict::new(py);
                options.set_item(intern!(py, "dtype"), dtype)?;
                options.set_item(intern!(py, "device"), self.device)?;
                (self.torch.empty_strided.bind(py)).call((sizes, steps), Some(&options))?
            }
        };
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let dtype = self.torch.dtype("a result", dtype)?;
        Ok((tensor, Matrix::contiguous(address, dtype, shape)))
    }
}
