#include "rig.h"
const case_t window_cases[] = {{NULL, NULL}};
