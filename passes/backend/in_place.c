// An operator is listed only if its CPU kernels in ONNX Runtime read no input element after writing the
// output element of that index. Being elementwise is not sufficient: FastGelu keeps an intermediate result in
// the output and then reads the input again, and so does LogSoftmax for float64. Sum, Min and Max may start
// by copying input 0 to the output. Gelu and QuickGelu are the exception: their kernels are like FastGelu's,
// but they have one input, and so the executor's backend runs them on a copy of one tile at a time.
#include "backend/in_place.h"

enum : uint8_t { FIRST = 1, SECOND = 2, THIRD = 4, EITHER = FIRST | SECOND };

// By opcode: the bit mask of the inputs that may be overwritten.
// clang-format off
static const uint8_t input_masks[OP_COUNT] = {
    [OP_Abs] = FIRST, [OP_Acos] = FIRST, [OP_Acosh] = FIRST, [OP_Asin] = FIRST, [OP_Asinh] = FIRST,
    [OP_Atan] = FIRST, [OP_Atanh] = FIRST, [OP_BitwiseNot] = FIRST, [OP_Ceil] = FIRST, [OP_Celu] = FIRST,
    [OP_Clip] = FIRST, [OP_Cos] = FIRST, [OP_Cosh] = FIRST, [OP_Elu] = FIRST, [OP_Erf] = FIRST,
    [OP_Exp] = FIRST, [OP_Floor] = FIRST, [OP_HardSigmoid] = FIRST, [OP_HardSwish] = FIRST,
    [OP_LeakyRelu] = FIRST, [OP_Log] = FIRST, [OP_Mish] = FIRST, [OP_Neg] = FIRST, [OP_Not] = FIRST,
    [OP_PRelu] = FIRST, [OP_Reciprocal] = FIRST, [OP_Relu] = FIRST, [OP_Round] = FIRST, [OP_Selu] = FIRST,
    [OP_Shrink] = FIRST, [OP_Sigmoid] = FIRST, [OP_Sign] = FIRST, [OP_Sin] = FIRST, [OP_Sinh] = FIRST,
    [OP_Softplus] = FIRST, [OP_Softsign] = FIRST, [OP_Sqrt] = FIRST, [OP_Tan] = FIRST, [OP_Tanh] = FIRST,
    [OP_ThresholdedRelu] = FIRST, [MS_BiasGelu] = FIRST,
    [OP_Gelu] = FIRST, [MS_Gelu] = FIRST, [MS_QuickGelu] = FIRST,
    [OP_Add] = EITHER, [OP_Sub] = EITHER, [OP_Mul] = EITHER, [OP_Div] = EITHER, [OP_Mod] = EITHER,
    [OP_Pow] = EITHER, [OP_And] = EITHER, [OP_Or] = EITHER, [OP_Xor] = EITHER, [OP_BitwiseAnd] = EITHER,
    [OP_BitwiseOr] = EITHER, [OP_BitwiseXor] = EITHER,
    [OP_Sum] = FIRST, [OP_Min] = FIRST, [OP_Max] = FIRST, [OP_Where] = SECOND | THIRD,
    [OP_Softmax] = FIRST, [OP_BatchNormalization] = FIRST, [OP_InstanceNormalization] = FIRST,
    [OP_LayerNormalization] = FIRST, [OP_RMSNormalization] = FIRST,
};
// clang-format on

bool in_place_allows_input(OpCode opcode, uint64_t input_index) {
    return input_index < MAX_IN_PLACE_INPUTS && input_masks[opcode] >> input_index & 1;
}
