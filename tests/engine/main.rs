//! The engine alone, on a virtual clock.

mod allocation;
mod fixture;
mod simulation;
mod world;
