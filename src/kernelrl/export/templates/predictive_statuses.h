,
    /* With each of the rest, the action is written. First, a reading is NaN, and is bridged. */
    ${P}_MISSING = 4,
    /* A reading has been NaN for more than ${P}_BRIDGE_SAMPLES. Make the plant safe. */
    ${P}_LOST = 5,
    /* A signal, a state, an unknown or a load is outside what the system's file declares. */
    ${P}_OUTSIDE = 6,
    /* The horizon has passed. */
    ${P}_ENDED = 7
