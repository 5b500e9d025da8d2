#![cfg_attr(fuzzing, no_main)]

ramet_fuzz::target!(frames);
