//! The calls that the layer stands in. All others go straight down the chain.

#![allow(non_snake_case, clippy::too_many_arguments, clippy::missing_transmute_annotations)]

use gputally_abi::codes::State;

use super::commands::{enqueue, map, transfer};
use super::constants::CL_INVALID_OPERATION;
use super::effect::Action::{Fill, Kernel, ToDevice, ToHost, WithinDevice};
use super::effect::{self, create, launched, mapped, pixels, unmapped, volume};
use super::next::{LOADERS, Next};
use super::{Call, completion, devices, failure, queues};

/// A row is the index in the dispatch table, the name, the arguments, the state, and what to do if
/// that is more than to forward the call. A call in the state `Useful` is timed only if its hook says so.
/// The rows after `asked` are calls that only the adapter itself makes.
macro_rules! calls {
    (
        $($index:literal $name:ident($($argument:ident)*) $state:ident $(|$call:ident| $hook:expr)?;)*
        asked: $($other_index:literal $other:ident($($other_argument:ident)*);)*
    ) => {
        calls!(@methods $($index $name($($argument)*))* $($other_index $other($($other_argument)*))*);

        /// What all loaders share of each wrapper.
        mod shared {
            use super::*;
            $(
                #[inline(never)]
                #[allow(unused_unsafe)]
                pub unsafe fn $name($($argument: usize,)* next: &'static Next) -> usize {
                    let call = Call {
                        next,
                        index: $index,
                        name: stringify!($name),
                        arguments: [$($argument),*],
                        // SAFETY: `Call` vouches for the arguments.
                        invoke: |next, [$($argument),*]| unsafe { next.$name($($argument),*) },
                    };
                    // SAFETY: each row gives its hook the arguments that it asks for, and the
                    // program answers for their validity.
                    let run = || unsafe { calls!(@run call $($call $hook)?) };
                    if State::$state == State::Useful { run() } else { call.timed(State::$state, run, |_| true) }
                }
            )*
        }

        fn wrappers_for<const LOADER: usize>(each: &mut dyn FnMut(usize, usize)) {
            $(
                unsafe extern "C" fn $name<const LOADER: usize>($($argument: usize),*) -> usize {
                    // SAFETY: the program's own arguments.
                    unsafe { shared::$name($($argument,)* &LOADERS[LOADER]) }
                }
                each($index, ($name::<LOADER> as *const ()).expose_provenance());
            )*
        }
    };
    (@run $given:ident) => { $given.forward() };
    (@run $given:ident $call:ident $hook:expr) => {{ let $call = $given; $hook }};
    (@methods $($index:literal $name:ident($($argument:ident)*))*) => {
        impl Next {$(
            #[inline(always)]
            pub unsafe fn $name(&self, $($argument: usize),*) -> usize {
                type Function = Option<unsafe extern "C" fn($($argument: usize),*) -> usize>;
                // SAFETY: the entry is null or this function, and the caller vouches for the arguments.
                unsafe {
                    let function: Function = core::mem::transmute(self.entry($index));
                    function.map_or(failure(CL_INVALID_OPERATION), |function| function($($argument),*))
                }
            }
        )*}
    };
}

/// Calls `each` with the index and the address of every wrapper for one of the [`LOADERS`].
pub fn wrappers(loader: usize, each: &mut dyn FnMut(usize, usize)) {
    match loader {
        0 => wrappers_for::<0>(each),
        1 => wrappers_for::<1>(each),
        2 => wrappers_for::<2>(each),
        _ => wrappers_for::<3>(each),
    }
}

calls! {
    // Platforms, devices and contexts.
    0 clGetPlatformIDs(a b c) Useful |call| devices::enumerate(call);
    2 clGetDeviceIDs(a b c d e) Useful |call| devices::enumerate(call);
    93 clCreateSubDevices(a b c d e) GpuOther;
    4 clCreateContext(a b c d e f) GpuOther;
    5 clCreateContextFromType(a b c d e) GpuOther;
    7 clReleaseContext(a) GpuOther;
    65 clGetExtensionFunctionAddress(name) Useful |call| queues::extension(call, name);
    107 clGetExtensionFunctionAddressForPlatform(a name) Useful |call| queues::extension(call, name);

    // Queues.
    9 clCreateCommandQueue(a device flags d) GpuOther |call| queues::create(call, device, flags);
    123 clCreateCommandQueueWithProperties(a device list d) GpuOther
        |call| queues::create_with_list(call, device, list);
    10 clRetainCommandQueue(queue) Useful |call| queues::retain(call, queue);
    11 clReleaseCommandQueue(queue) GpuOther |call| queues::release(call, queue);
    12 clGetCommandQueueInfo(a b c d e) Useful |call| queues::info(call);
    13 clSetCommandQueueProperty(a b c d) GpuOther |call| queues::set_property(call);
    46 clFlush(a) GpuLaunch;

    // Programs and kernels.
    26 clCreateProgramWithSource(a b c d e) GpuOther;
    27 clCreateProgramWithBinary(a b c d e f g) GpuOther;
    97 clCreateProgramWithBuiltInKernels(a b c d e) GpuOther;
    138 clCreateProgramWithIL(a b c d) GpuOther;
    30 clBuildProgram(a b c d e f) GpuCompile;
    98 clCompileProgram(a b c d e f g h i) GpuCompile;
    99 clLinkProgram(a b c d e f g h i) GpuCompile;
    32 clGetProgramInfo(a b c d e) GpuOther;
    29 clReleaseProgram(a) GpuOther;
    100 clUnloadPlatformCompiler(a) GpuOther;
    34 clCreateKernel(a b c) GpuOther;
    35 clCreateKernelsInProgram(a b c d) GpuOther;
    137 clCloneKernel(a b) GpuOther;
    37 clReleaseKernel(a) GpuOther;
    38 clSetKernelArg(a b c d) GpuLaunch;
    134 clSetKernelArgSVMPointer(a b c) GpuLaunch;
    135 clSetKernelExecInfo(a b c d) GpuLaunch;
    59 clEnqueueNDRangeKernel(a kernel c d e f g h i) GpuLaunch |call| enqueue(call, || launched(call.next, kernel));
    60 clEnqueueTask(a kernel c d e) GpuLaunch |call| enqueue(call, || launched(call.next, kernel));
    61 clEnqueueNativeKernel(a b c d e f g h i j) GpuLaunch |call| enqueue(call, || Kernel.of(0));

    // Events and waits.
    41 clWaitForEvents(a b) GpuSync |call| completion::wait(call);
    47 clFinish(a) GpuSync |call| completion::wait(call);
    42 clGetEventInfo(event name c value e) Useful |call| completion::event_info(call, event, name, value);
    45 clGetEventProfilingInfo(event b c d e) Useful |call| queues::profiling_info(call, event);
    44 clReleaseEvent(event) Useful |call| queues::release_event(call, event);
    85 clSetUserEventStatus(a b) GpuOther;
    62 clEnqueueMarker(a b) GpuOther;
    105 clEnqueueMarkerWithWaitList(a b c d) GpuOther;
    64 clEnqueueBarrier(a) GpuOther;
    106 clEnqueueBarrierWithWaitList(a b c d) GpuOther;
    63 clEnqueueWaitForEvents(a b c) GpuOther;

    // Memory objects.
    14 clCreateBuffer(context flags size d e) GpuMemory |call| create(call, context, flags, Some(size));
    146 clCreateBufferWithProperties(context b flags size e f) GpuMemory
        |call| create(call, context, flags, Some(size));
    96 clCreateImage(context flags c d e f) GpuMemory |call| create(call, context, flags, None);
    147 clCreateImageWithProperties(context b flags d e f g) GpuMemory
        |call| create(call, context, flags, None);
    15 clCreateImage2D(context flags c d e f g h) GpuMemory |call| create(call, context, flags, None);
    16 clCreateImage3D(context flags c d e f g h i j) GpuMemory |call| create(call, context, flags, None);
    82 clCreateSubBuffer(a b c d e) GpuMemory;
    124 clCreatePipe(a b c d e f) GpuMemory;
    18 clReleaseMemObject(a) GpuMemory;
    104 clEnqueueMigrateMemObjects(a count objects flags e f g) GpuCopy
        |call| enqueue(call, || effect::objects_migrated(call.next, count, objects, flags));
    58 clEnqueueUnmapMemObject(a object start d e f) GpuCopy |call| enqueue(call, || unmapped(object, start));

    // Buffers.
    48 clEnqueueReadBuffer(a b blocking d size f g h i) GpuCopy
        |call| transfer(call, blocking, || ToHost.of(size));
    49 clEnqueueWriteBuffer(a b blocking d size f g h i) GpuCopy
        |call| transfer(call, blocking, || ToDevice.of(size));
    50 clEnqueueCopyBuffer(a b c d e size g h i) GpuCopy |call| enqueue(call, || WithinDevice.of(size));
    86 clEnqueueReadBufferRect(a b blocking d e region g h i j k l m n) GpuCopy
        |call| transfer(call, blocking, || ToHost.of(volume(region)));
    87 clEnqueueWriteBufferRect(a b blocking d e region g h i j k l m n) GpuCopy
        |call| transfer(call, blocking, || ToDevice.of(volume(region)));
    88 clEnqueueCopyBufferRect(a b c d e region g h i j k l m) GpuCopy
        |call| enqueue(call, || WithinDevice.of(volume(region)));
    102 clEnqueueFillBuffer(a b c d e size g h i) GpuCopy |call| enqueue(call, || Fill.of(size));
    56 clEnqueueMapBuffer(a buffer blocking flags e size g h i j) GpuCopy
        |call| map(call, blocking, |start| mapped(buffer, start, flags, size));

    // Images.
    51 clEnqueueReadImage(a image blocking d region f g h i j k) GpuCopy
        |call| transfer(call, blocking, || ToHost.of(pixels(call.next, image, region)));
    52 clEnqueueWriteImage(a image blocking d region f g h i j k) GpuCopy
        |call| transfer(call, blocking, || ToDevice.of(pixels(call.next, image, region)));
    53 clEnqueueCopyImage(a image c d e region g h i) GpuCopy
        |call| enqueue(call, || WithinDevice.of(pixels(call.next, image, region)));
    54 clEnqueueCopyImageToBuffer(a image c d region f g h i) GpuCopy
        |call| enqueue(call, || WithinDevice.of(pixels(call.next, image, region)));
    55 clEnqueueCopyBufferToImage(a b image d e region g h i) GpuCopy
        |call| enqueue(call, || WithinDevice.of(pixels(call.next, image, region)));
    103 clEnqueueFillImage(a image c d region f g h) GpuCopy
        |call| enqueue(call, || Fill.of(pixels(call.next, image, region)));
    57 clEnqueueMapImage(a image blocking flags e region g h i j k l) GpuCopy
        |call| map(call, blocking, |start| mapped(image, start, flags, pixels(call.next, image, region)));

    // Shared virtual memory.
    126 clSVMAlloc(a b size d) GpuMemory |call| effect::svm_allocate(call, size);
    127 clSVMFree(a start) GpuMemory |call| effect::svm_free(call, start);
    128 clEnqueueSVMFree(a count pointers callback e f g h) GpuMemory
        |call| effect::svm_free_later(call, count, pointers, callback);
    129 clEnqueueSVMMemcpy(a blocking to from size f g h) GpuCopy
        |call| transfer(call, blocking, || effect::svm_copied(to, from, size));
    130 clEnqueueSVMMemFill(a b c d size f g h) GpuCopy |call| enqueue(call, || Fill.of(size));
    131 clEnqueueSVMMap(a blocking flags start size f g h) GpuCopy
        |call| transfer(call, blocking, || mapped(0, start, flags, size));
    132 clEnqueueSVMUnmap(a start c d e) GpuCopy |call| enqueue(call, || unmapped(0, start));
    139 clEnqueueSVMMigrateMem(a count pointers sizes flags f g h) GpuCopy
        |call| enqueue(call, || effect::svm_migrated(count, pointers, sizes, flags));

    // Objects shared with OpenGL and EGL.
    66 clCreateFromGLBuffer(a b c d) GpuMemory;
    108 clCreateFromGLTexture(a b c d e f) GpuMemory;
    69 clCreateFromGLRenderbuffer(a b c d) GpuMemory;
    119 clCreateFromEGLImageKHR(a b c d e f) GpuMemory;
    72 clEnqueueAcquireGLObjects(a b c d e f) GpuOther;
    73 clEnqueueReleaseGLObjects(a b c d e f) GpuOther;
    120 clEnqueueAcquireEGLObjectsKHR(a b c d e f) GpuOther;
    121 clEnqueueReleaseEGLObjectsKHR(a b c d e f) GpuOther;

    asked:
    3 clGetDeviceInfo(a b c d e);
    8 clGetContextInfo(a b c d e);
    20 clGetMemObjectInfo(a b c d e);
    21 clGetImageInfo(a b c d e);
    39 clGetKernelInfo(a b c d e);
    43 clRetainEvent(a);
    81 clSetEventCallback(a b c d);
}
