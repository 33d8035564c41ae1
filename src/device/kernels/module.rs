//! The kernels' code in one context.

use std::ffi::CString;

use cudarc::driver::{DriverError, result, sys};

/// Any one kernel.
const PROBE: &str = "control";

/// Loaded code, which lasts as long as its context. cudarc's own would keep the context alive, and
/// unloading it waits for the whole GPU.
#[derive(Clone, Copy)]
pub struct Module(sys::CUmodule);

/// A kernel of a [`Module`].
#[derive(Clone, Copy)]
pub struct Function(pub sys::CUfunction);

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    /// Loads a fatbin, a cubin or PTX that ends in a zero into the current context.
    pub fn load(image: &[u8]) -> Result<Self, DriverError> {
        // The driver wants an aligned image, which a new allocation is.
        let image = image.to_vec();
        // SAFETY: the image is whole, and a module that fails the probe has no other user.
        unsafe {
            let module = Self(result::module::load_data(image.as_ptr().cast())?);
            // With lazy loading, the driver first looks at the code when it is asked for a kernel.
            if let Err(error) = module.function(PROBE) {
                let _ = result::module::unload(module.0);
                return Err(error);
            }
            Ok(module)
        }
    }

    /// # Safety
    /// The module's context must be current.
    pub unsafe fn function(self, name: &str) -> Result<Function, DriverError> {
        let name = CString::new(name).expect("a kernel's name has no zero byte");
        // SAFETY: the caller's promise.
        unsafe { result::module::get_function(self.0, name) }.map(Function)
    }
}
