"""What the loops of a predictive controller read (`Tables`, t) and write (`Work`, w).

Sizes: n states, m controls, b barriers, p sensors, s signals, N stages, and q hidden parameters,
which are the unknowns and then the undeclared loads. The estimate is (hidden, x), of e = q + n
numbers. A stage's point is v = (x, previous, u), of which z = (x, previous) is carried on; it has
no `previous` unless a slew limit or the cost needs it. Times are in samples, and barriers in units
of their typical sizes.
"""

from kernelrl.compute.records import Indices, Matrix, Record, Stack, Vector

__all__ = ["Tables", "Work"]


class Tables(Record, constant=True):
    """The constants of one controller."""

    # The addresses of the model's programs.
    advance: int
    evaluate: int
    curvature: int
    final_curvature: int

    # The plant.
    discrete: int
    sample_time: float
    discount: float  # rate for one sample
    horizon: int  # 0 if there is none
    middle: Vector  # of the range of each number of v
    span: Vector
    period: Vector  # 0 where there is none
    signal_ranges: Matrix  # (s, 2)
    barrier_sizes: Vector
    clearances: Vector  # (b,), for the motion between checks
    suspicion: float  # the factor on an exposure at which the backup is run
    cost_scale: float  # of one sample

    # The actuators.
    control_ranges: Matrix  # (m, 2)
    slew: Vector  # in one sample
    secants: Vector  # (v,), the steps of the look-ahead's differences, in those of `nudge`
    ramps: Indices  # whether a control moves evenly through a stage, and does not jump
    delays: Indices
    least_delay: int
    dwell: Indices
    levels: Matrix  # (m, most values)
    level_counts: Indices  # 0 for a continuous control

    # The observer.
    prior: Vector  # (e,)
    prior_covariance: Matrix
    estimate_ranges: Matrix  # (e, 2), as declared
    estimate_bounds: Matrix  # (e, 2), beyond which no estimate goes
    tolerances: Vector  # (e,), how far beyond its range a number counts as within it
    frictions: Vector  # (e,), how much further while the plant may be stuck
    estimate_spans: Vector
    noise: Matrix  # (e, e), the declared covariance of one sample
    drift: Vector  # (e,), the variance of one sample that stands for errors of the model
    most_boost: float
    sensor_variance: Vector
    sensor_period: Vector
    bridge: int  # the samples for which a reading may be missing
    sample_steps: int  # integration steps in one sample

    # The look-ahead.
    nodes: Indices  # (N + 1,), where stages begin
    steps: Indices  # (N,), integration steps
    window: int  # until when controls with values follow their schedules
    rounds: int  # of the search among schedules
    iterations: int
    explores: int  # whether other first guesses are tried at every sample
    exact: int  # whether the Hessian has the curvature of the dynamics
    factor_rows: Indices  # where the outputs of `curvature` stand in a factor of the Hessian
    factor_columns: Indices
    final_rows: Indices
    final_columns: Indices
    jumping: Indices  # the signals whose jumps can break a limit

    # The terminal value.
    rests: int  # whether there is an equilibrium to end near
    first_target: Vector  # (n + m,)
    rest_weights: Vector  # (n,), of the squared rates; 0 for a state that need not rest
    costate_bounds: Vector
    terminal: Matrix  # (z, z), the Hessian of the regulator's cost-to-go
    centres: Matrix  # (features, centres) of the kernel value function, in kernel widths
    values: Vector
    basin: float  # the regulator's cost-to-go at which the kernel value function takes over


class Work(Record):
    """What one step writes. Only `memory` lasts from one step to the next."""

    memory: Vector  # the fields down to `lanes` are its parts
    samples: float  # since the start
    effort: float  # the factor on the iterations of the next sample
    told: float  # whether the control before the first sample was given
    estimate: Vector
    covariance: Matrix
    bias: Vector  # (p,), the running mean of the normalised innovations
    boost: float  # the factor on `drift`
    slipped: float  # the samples since dry friction last held the plant
    strayed: float  # the samples for which an estimate has been outside its range
    ages: Vector  # (p + s,), since each reading was last there
    signals: Vector
    sent: Matrix  # (longest delay + 1, m), the commands, newest first
    target: Vector  # (n + m,), the optimal equilibrium
    costate: Vector
    plan: Matrix  # (N + 1, v)
    gains: Stack  # (N, m, v), on z and on the controls before each
    planned: Vector  # (N + 1,), the plan's nodes
    damping: float
    trust: Vector  # (b,), the share of its back-off that each barrier has reached
    last_active: Vector  # the number of active rows, and then each
    switch_times: Matrix  # (m, segments)
    switch_levels: Matrix
    random: float

    lanes: Matrix  # the programs' inputs, a column for each lane; down to `results`, its rows
    uncertain: Matrix  # (e, lanes), which is `hidden` and `x`
    hidden: Matrix
    x: Matrix
    paid: Vector
    lowest: Matrix  # (b, lanes)
    clock: Vector
    before: Matrix  # (m, lanes), the controls as the stage begins
    after: Matrix
    lane_signals: Matrix
    lane_costates: Matrix
    origin: Vector  # the sample at which `clock` is 0
    begin: Vector  # of the stage
    length: Vector
    stride: Vector  # of an integration step

    results: Matrix  # the programs' outputs; down to `reading`, the rows that `evaluate` writes
    readings: Matrix
    barriers: Matrix
    rates: Matrix
    cost: Vector
    final_cost: Vector
    going: Vector  # 0 at the goal, and otherwise 1
    goal_margin: Vector
    stuck: Vector
    features: Matrix

    reading: Vector
    applied: Vector  # NaN where the loop's own command was applied
    answer: Vector  # the control, the margin, the cost-to-go and the tightest barrier

    nudges: Vector  # of each lane, for finite differences
    transition: Matrix  # (e + m, e), the derivatives of the next estimate by each lane
    product: Matrix  # (e, e)
    sensitivity: Vector
    kalman_gain: Vector
    correction: Vector
    start: Vector  # (z,), after the least delay
    early_margins: Vector  # (b,), until then
    riding: Vector  # the back-off for staying at a limit
    last_exposure: Vector
    last_worst: Vector
    watched: Indices
    sigma_points: Matrix  # (e, e), the errors of the estimate that the lanes try
    threats: Vector  # (b,), above 0 where the backup must be run
    leeway: Vector  # how much of the backup's worst case a margin leaves out
    worst_estimates: Matrix  # (b, e)
    worst_signals: Matrix  # (b, jumping signals)
    escapes: Matrix  # (b, m), the signs of the changes that raise a barrier
    backup_margins: Vector
    command: Vector
    backoffs: Matrix  # (N, 2b), for both halves of each stage
    alerts: Matrix

    count: int  # of stages
    grid: Indices  # (N + 1,)
    ending: int  # whether the look-ahead reaches the horizon
    relaxed: int  # whether controls with values count as continuous throughout
    jacobians: Stack  # (N, z, v)
    midway: Stack  # (N, n, v), the same half-way through each stage
    middles: Matrix  # (N, n)
    gradients: Matrix  # (N + 1, v)
    normals: Stack  # (N, 2b, v)
    room: Matrix  # (N, 4m + 2b): ranges, slew limits and barriers at the plan
    hessian: Matrix  # (v + 1, v), with the gradient as its last row
    value: Matrix  # (z + 1, z), the same for the cost-to-go
    factor: Matrix  # (v, v)
    projected: Matrix  # (v, v)
    offsets: Matrix  # (N, m)
    roots: Matrix  # (N, m), 0 where a control is not free

    whitened: Vector  # (N m,), the variables of the quadratic program
    moves: Matrix  # (N + 1, v)
    slack: Matrix  # like `room`
    adjoint: Matrix  # (2, v)
    actives: int
    active: Indices
    rows: Matrix
    triangle: Matrix
    constants: Vector
    multipliers: Vector
    wanted: Vector
    prices: Vector  # (b,)

    trials: Stack  # (N + 1, v, 8)
    feedback: Matrix  # (N, 8)
    deviations: Matrix  # (v, 8)
    merits: Vector
    costs: Vector
    margins: Matrix  # (b, 8)
    ends: Vector  # (lanes,), terminal values
    nearness: float  # the weight of the regulator in the first lane's terminal value
    trial_times: Stack  # (8, m, segments)
    trial_levels: Stack

    target_rows: Matrix  # (2m + b + 1, n + m + 2)
    target_step: Vector
