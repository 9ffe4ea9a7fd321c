"""The per-instrument state machine. It does no I/O, and receives the time as an input.

Components are structs that hold the stored state, and only their own methods change it:

=================  ===================================  ==========================================
Module             Component                            State
=================  ===================================  ==========================================
`classification`   `ScanClassifier`, `CounterTracker`   Service, changeovers, counter gaps
`references`       `ReferenceTracker`                   THz reference pulses
`standards`        `StandardStore`, `StandardCheck`     Scans of standards, and their deviations
`lab_values`       `LabStore`                           Lab values, and those that await a scan
`lab_validation`   `LabValidator`                       Matched lab values, and their tests
`refits`           `RefitQueue`                         Requested refits
`lineage`          `ModelLineage`                       The active, earlier and candidate models
=================  ===================================  ==========================================

No component modifies another. Three layers coordinate them: a `Product` evaluates one product's
evidence and requests refits; `Lifecycle` begins epochs and activates models; and `Monitor` routes
scans, and passes commands and lab values to its `InputHandler`.
"""
